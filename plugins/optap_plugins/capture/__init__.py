"""Building blocks for analyses: replay an operator call, store tensors, and leave a model as it was."""

from optap_plugins.capture.captured_call import CapturedCall
from optap_plugins.capture.model_state import ModelState, preserve_model
from optap_plugins.capture.tensor_store import TensorStore, save_tensors

__all__ = ["CapturedCall", "ModelState", "TensorStore", "preserve_model", "save_tensors"]
