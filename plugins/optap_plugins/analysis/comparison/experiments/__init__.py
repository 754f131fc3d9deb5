"""Further runs of the whole models: what rounding does to the results, and what a repair does."""
