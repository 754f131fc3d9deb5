version: 1
features:
- use: smooth
  scales: smoothing.safetensors
- use: fake_quant
  format: int8
