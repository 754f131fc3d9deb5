"""Every private torch name that optap uses, and what it assumes of torch's internals."""
