"""Building blocks for analyses: replay an operator call, store tensors, and leave a model as it was."""

from optap_plugins.capture.model_state import ModelState, preserve_model

__all__ = ["ModelState", "preserve_model"]
