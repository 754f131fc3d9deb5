"""Describe the culprit of a comparison as a `Repro`, from which `save_repro` writes a script."""
