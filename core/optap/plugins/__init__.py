"""Find, register and block plugins."""

from optap.plugins._catalog import (
    KINDS,
    Status,
    block,
    create,
    get,
    kinds,
    names,
    register,
    status,
    unblock,
    unregister,
)
from optap.plugins._loading import Kind, NotInstalled
from optap.plugins._options import Description, Option, describe

__all__ = [
    "KINDS",
    "Description",
    "Kind",
    "NotInstalled",
    "Option",
    "Status",
    "block",
    "create",
    "describe",
    "get",
    "kinds",
    "names",
    "register",
    "status",
    "unblock",
    "unregister",
]
