"""The ``stats`` feature, and the built-in statistics."""

from optap.provisional import moved_classes

moved_classes(__name__, Stats=f"{__name__}.feature:Stats")
