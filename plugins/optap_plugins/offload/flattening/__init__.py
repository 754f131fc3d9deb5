"""Present a module with nested arguments and results as a function of plain tensors."""
