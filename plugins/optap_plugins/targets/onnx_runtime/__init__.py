"""The ``onnxruntime`` target. Only `target` can be imported without ONNX Runtime."""
