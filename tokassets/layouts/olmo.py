"""OLMo-core's arrays, under the names that Ai2's scripts look for.

    token_ids_part_0000.npy     ids end to end, with no NumPy header
    token_ids_part_0000.csv.gz  a line for each document, which starts `start,end`, in tokens
    labels_mask_part_0000.npy   a byte a token, 1 if it is trained, not shifted

None of them says how wide an id is.
"""

import gzip
import warnings
import zlib
from typing import IO

import numpy as np
import orjson

from tokassets.base.arrays import Integers

ID_WIDTHS = (1, 2, 4, 8)


def data_name(number: str) -> str:
    return f"token_ids_part_{number}.npy"


def index_of(data: str) -> str:
    return f"{data.rpartition('.')[0]}.csv.gz"


def mask_of(data: str) -> str | None:
    """Return the name of the mask that would go with a file of ids, if its name allows one."""
    folder, slash, name = data.rpartition("/")
    if "token_ids" not in name:
        return None
    return folder + slash + name.replace("token_ids", "labels_mask")


def index_text(starts: Integers) -> bytes:
    """Return the lines of an index. JSON writes them many times faster than formatting would."""
    pairs = np.column_stack([starts[:-1], starts[1:]])
    return (
        orjson.dumps(pairs, option=orjson.OPT_SERIALIZE_NUMPY)[2:-2].replace(b"],[", b"\n") + b"\n"
    )


def read_ends(index: IO[bytes]) -> Integers:
    """Return where each document ends. Raise ValueError unless they lie end to end."""
    try:
        with (
            gzip.open(index, "rt", encoding="latin-1", newline="") as lines,
            warnings.catch_warnings(action="ignore"),  # of a file with no lines
        ):
            starts, ends = np.loadtxt(
                lines,
                np.int64,
                comments=None,
                delimiter=",",
                quotechar='"',
                usecols=(0, 1),
                ndmin=2,
            ).T
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"it cannot be read ({error})") from None
    expected = np.append(0, ends)[:-1]
    for row in np.flatnonzero(starts != expected)[:1]:
        raise ValueError(f"document {row:,} starts at {starts[row]}, and not {expected[row]}")
    return np.ascontiguousarray(ends)
