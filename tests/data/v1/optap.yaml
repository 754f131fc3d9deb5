version: 1
features:
  - use: stats
    select: "*/linear"
    exclude: head
    tensors: [activation, weight, gradient]
    stats: [min, max, mean, histogram]
    every: 2
    start: 0
    stop: 2
  - use: stats
    select: /log/0
    tensors: output
    stats: [min, max, nan_count]
    windows: [[1, 1]]
  - use: dump
    select: fc/linear/0@0
    tensors: activation
    encoded: true
    stop: 0
  - use: fake_quant
    format: {name: int8, scaling: row}
    gemms: [fprop]
  - use: keep_precision
    select: "re:^head$"
  - use: quant_stats
    layers_only: true
    stop: 0
sinks: [{use: csv, path: records.csv}]
rules: []
block: []
per_rank: false
