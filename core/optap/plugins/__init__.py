"""Find, register and block plugins."""

from optap.plugins._catalog import (
    KINDS,
    Status,
    block,
    create,
    get,
    names,
    register,
    status,
    unblock,
    unregister,
)
from optap.plugins._loading import NotInstalled
from optap.plugins._options import Description, Option, describe

__all__ = [
    "KINDS",
    "Description",
    "NotInstalled",
    "Option",
    "Status",
    "block",
    "create",
    "describe",
    "get",
    "names",
    "register",
    "status",
    "unblock",
    "unregister",
]
