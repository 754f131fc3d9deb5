"""The warning for ``assert compare(...)``, which passes whatever was found."""

import warnings

import optap


def warn_of_truth_test(what: str) -> None:
    """Call it from ``__bool__``. The answer stays True, as in the first release."""
    warnings.warn(
        f"A {what} is always true, whatever it found. Test its .ok instead.", optap.OptapWarning, stacklevel=3
    )
