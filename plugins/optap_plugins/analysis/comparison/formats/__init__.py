"""The formats of really quantized weights. Nothing here knows a tape, so any kind of candidate can use it."""
