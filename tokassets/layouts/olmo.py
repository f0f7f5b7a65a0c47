"""OLMo-core's arrays, under the names that Ai2's scripts look for.

    token_ids_part_0000.npy     ids end to end, with no NumPy header
    token_ids_part_0000.csv.gz  a line for each document, which starts `start,end`, in tokens
    labels_mask_part_0000.npy   a byte a token, 1 if it is trained, not shifted

None of them says how wide an id is.
"""

import gzip
import math
import warnings
import zlib
from typing import IO

import numpy as np
import orjson

from tokassets.base.arrays import Integers
from tokassets.base.errors import BadFile
from tokassets.layouts.ranges import CUT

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


def read_header(file: IO[bytes], size: int) -> tuple[str, int, int]:
    """Return a real `.npy` file's dtype, where its ids start, and its rows' length or else 0."""
    formats = np.lib.format
    try:
        is_first_version = formats.read_magic(file) == (1, 0)
        read = formats.read_array_header_1_0 if is_first_version else formats.read_array_header_2_0
        shape, is_transposed, dtype = read(file)
    except ValueError as error:
        raise BadFile(f"its NumPy header is damaged ({error}). {CUT}") from None
    if dtype.kind not in "iu" or (is_transposed and len(shape) > 1):
        raise BadFile(f"it is an array of {dtype} in the shape {shape}, and not ids in order")
    if size != (expected := file.tell() + math.prod(shape) * dtype.itemsize):
        raise BadFile(f"it has {size:,} bytes, and its header says {expected:,}. {CUT}")
    has_rows = len(shape) > 1 and 1 < shape[-1] < math.prod(shape)
    return dtype.str, file.tell(), shape[-1] if has_rows else 0
