version: 1
features:
- use: fake_quant
  format:
    name: int8
    scaling: row
  select:
  - small/linear/0
  - head/linear/0
  tensors:
  - weight
- use: fake_quant
  format:
    name: int4
    scaling: row
  select:
  - large/linear/0
  tensors:
  - weight
