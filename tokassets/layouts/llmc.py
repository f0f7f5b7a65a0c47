"""The `.bin` of llm.c, modded-nanogpt and NeMo Automodel: 256 int32, then ids end to end.

    magic, version, tokens, and for Automodel the bytes of an id; the rest is 0

Nothing marks a document but the delimiter, which these trainers expect before it.
"""

import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokassets.base.errors import BadFile
from tokassets.layouts.ranges import CUT

HEADER_BYTES = 1024

_MAGIC_AND_VERSION = {2: (20240520, 1), 4: (20240801, 7)}  # by the bytes of an id
_AUTOMODEL_MAGIC = 278895051
_WIDTHS = {magic: width for width, (magic, _) in _MAGIC_AND_VERSION.items()}


def header(tokens: int, id_bytes: int, *, for_automodel: bool) -> NDArray[Any]:
    fields = [*_MAGIC_AND_VERSION[id_bytes], tokens, 0]
    if for_automodel:
        fields = [_AUTOMODEL_MAGIC, 1, tokens, id_bytes]
    return np.array(fields + [0] * (HEADER_BYTES // 4 - len(fields)), "<i4")


def has_magic(head: bytes) -> bool:
    return int.from_bytes(head[:4], "little") in (*_WIDTHS, _AUTOMODEL_MAGIC)


def dtype_of(head: bytes, size: int) -> str:
    """Return the dtype of a file that begins with `head`, if it has the size that it states."""
    magic, _, count, stated_width = struct.unpack_from("<4i", head.ljust(16))
    width = stated_width if magic == _AUTOMODEL_MAGIC else _WIDTHS.get(magic)
    if width not in (2, 4):
        raise BadFile("it does not begin with llm.c's header. Mend `format:`")
    if size != (expected := HEADER_BYTES + width * count):
        raise BadFile(
            f"it has {size:,} bytes, and its header says {expected:,}, so it is cut short or "
            f"damaged. {CUT}"
        )
    return f"<u{width}"
