"""The ``record`` feature: sketches of a training run, for ``optap diff`` to compare with another's."""
