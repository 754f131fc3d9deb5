"""Compare a model with an ONNX file whose names say nothing. docs/internals/onnx.md gives the method.

All its modules but `candidate` import ``onnx``, which is optional.
"""
