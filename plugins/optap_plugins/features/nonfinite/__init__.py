"""The ``nonfinite`` feature: where a NaN or an overflow is born."""
