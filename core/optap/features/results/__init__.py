"""What the features have found in one step, on this rank."""
