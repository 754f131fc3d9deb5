"""structlog over stdlib logging. Nothing here configures either: that is the host's business."""

import logging
import sys
import warnings
from typing import TYPE_CHECKING

from optap._errors import OptapWarning

if TYPE_CHECKING:
    import structlog


def get_logger(name: str) -> "structlog.stdlib.BoundLogger":
    """A structlog logger that writes to the stdlib logger `name`, whatever structlog's global setup."""
    import structlog  # slow to import, and most runs log nothing: so make no logger at import either

    logger: structlog.stdlib.BoundLogger = structlog.wrap_logger(
        logging.getLogger(name),
        processors=[
            structlog.stdlib.filter_by_level,
            structlog.processors.format_exc_info,
            structlog.processors.LogfmtRenderer(key_order=["event"]),
        ],
        wrapper_class=structlog.stdlib.BoundLogger,
        context_class=dict,
        cache_logger_on_first_use=True,
    )
    return logger


def warn(message: str) -> None:
    """Tell the user of something that would otherwise pass in silence."""
    warnings.warn(message, OptapWarning, stacklevel=3)


def warn_every_time(message: str) -> None:
    """As `warn`, but at the user's own line, and also where Python would drop it as a repeat."""
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith("optap."):
        frame = frame.f_back
    warnings.warn_explicit(message, OptapWarning, frame.f_code.co_filename, frame.f_lineno)
