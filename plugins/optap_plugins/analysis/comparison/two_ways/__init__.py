"""Compare two runs that split or pad the data differently, by matching the rows of their tensors.

docs/internals/compare-rows.md describes the method.
"""
