"""Export a module for a backend, cache the result, and notice when the module has changed since."""
