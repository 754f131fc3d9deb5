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

__all__ = [
    "KINDS",
    "Status",
    "block",
    "create",
    "get",
    "names",
    "register",
    "status",
    "unblock",
    "unregister",
]
