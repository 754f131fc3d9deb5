"""The ``dump`` feature."""

from typing import TYPE_CHECKING

import attrs

if TYPE_CHECKING:
    pass


@attrs.define(kw_only=True)
class Dump:
    """Saves tensors as safetensors files in the run folder, with a record that names each file.

    Options:
        max_mb: the most that this entry writes on each rank, in millions of bytes.
        high_precision: save the tensor as it is.
        encoded: save its codes and scales in the number format in use there.
    """

    max_mb: float = attrs.field(default=1000.0, validator=attrs.validators.gt(0))
    high_precision: bool = True
    encoded: bool = False
