"""datatrove's tokenized files, which nanotron reads.

X.ds           ids end to end, uint16 or uint32
X.ds.index     where each document ends, in tokens (u64)
X.ds.loss      a byte a token, 1 if it is trained
X.ds.metadata  `TOKENIZER|BYTES OF AN ID`, the tokens, and the tokens again for people
"""

from typing import IO

import numpy as np

from tokassets.base.errors import BadFile
from tokassets.layouts.ranges import CUT, ByteRange, StoredRange, array_in, range_by_ends

ID_WIDTHS = (2, 4)
END = "<i8"  # the dtype of the index


def index_of(data: str) -> str:
    return f"{data}.index"


def mask_of(data: str) -> str:
    return f"{data}.loss"


def metadata_of(data: str) -> str:
    return f"{data}.metadata"


def metadata_text(tokenizer: str, id_bytes: int, tokens: int) -> bytes:
    return f"{tokenizer}|{id_bytes}\n{tokens}\n{_metric(tokens)}".encode()


def read_metadata(content: bytes) -> tuple[str | None, tuple[int, ...]]:
    """Return the tokenizer that it names, and the widths that the ids may have."""
    line = content.decode(errors="replace").partition("\n")[0].strip()
    name, _, width = line.rpartition("|")
    return (name, (int(width),)) if width in map(str, ID_WIDTHS) else (None, ID_WIDTHS)


def read_range(
    index: IO[bytes], wanted: ByteRange, size: int, name: str, widths: tuple[int, ...]
) -> StoredRange:
    """Return the documents that start in some bytes of a `.ds` file."""
    count, rest = divmod(index.seek(0, 2), np.dtype(END).itemsize)
    if rest:
        raise BadFile(f"{name} is cut short. {CUT}")
    return range_by_ends(array_in(index, END, 0), count, wanted, size, name, widths)


def _metric(tokens: int) -> str:
    """Return three figures and a prefix, as datatrove writes them: `118 MT`."""
    rounded = float(f"{tokens:.3g}")
    thousands, digits = divmod(len(str(int(rounded))) - 1, 3)
    return f"{rounded / 1000**thousands:.{2 - digits}f} {' kMG'[thousands].strip()}T"
