"""`optap.trace`: run a model once, and keep its operator calls and the tensors between them as a graph."""
