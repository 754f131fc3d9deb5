"""From a mapping or a file to a checked `Config`."""
