"""Building blocks for analyses: replay an operator call, store tensors, and leave a model as it was."""

from optap_plugins.capture.captured_call import CapturedCall
from optap_plugins.capture.model_state import ModelState, preserve_model
from optap_plugins.capture.tensor_file import load_tensors, save_tensors
from optap_plugins.capture.tensor_store import TensorStore

__all__ = ["CapturedCall", "ModelState", "TensorStore", "load_tensors", "preserve_model", "save_tensors"]
