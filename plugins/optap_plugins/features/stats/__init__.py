"""The ``stats`` feature, and the built-in statistics."""
