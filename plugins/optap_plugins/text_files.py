"""Decode a user's text file, however its editor has encoded it."""

import codecs
import collections
import contextlib

FALLBACK = "cp1252"
"""An older Windows editor's code page. A wrong guess can spoil only letters outside ASCII."""

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def _wide_encoding(data: bytes) -> str | None:
    """UTF-16 or UTF-32, by the byte order mark or else by the zero bytes that ASCII has in them."""
    if marked := next((name for mark, name in _MARKS if data.startswith(mark)), None):
        return marked
    for name in ("utf-32-le", "utf-32-be"):
        with contextlib.suppress(UnicodeDecodeError):  # next to no other text passes for UTF-32
            if data.decode(name).strip("\0"):
                return name
    if b"\0" in data[:2]:
        return "utf-16-le" if data[0] else "utf-16-be"
    if b"\0" in data and not len(data) % 2:  # text in another script has them at its line ends
        units = collections.Counter(data[at : at + 2] for at in range(0, len(data), 2))
        little, big = units[b"\n\0"], units[b"\0\n"]
        if 2 * max(little, big) >= data.count(b"\n") > 0:
            return "utf-16-le" if little >= big else "utf-16-be"
    return None


def decode(data: bytes) -> tuple[str, str]:
    """The text and its encoding. It raises `UnicodeDecodeError` for what is no text."""
    encoding = _wide_encoding(data)
    try:
        return data.decode(encoding or "utf-8-sig"), encoding or "utf-8"
    except UnicodeDecodeError:
        if encoding:
            raise
    return data.decode(FALLBACK), FALLBACK
