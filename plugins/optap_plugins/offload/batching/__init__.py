"""Find the batch and sequence axes, test whether padding and splitting are safe, and do both."""
