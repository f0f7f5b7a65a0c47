"""The files of four trainers as sources. `tokassets.layouts` describes their bytes."""

import re
from functools import lru_cache
from typing import IO

import numpy as np

from tokassets.base.arrays import Integers
from tokassets.base.errors import BadFile
from tokassets.layouts import llmc, megatron, nanotron, olmo
from tokassets.layouts.ranges import CUT, ByteRange, StoredRange, range_by_ends, starting_in
from tokassets.sources import storage
from tokassets.sources.formats.token_files import (
    INDEX_BLOCK_BYTES,
    TokenFormat,
    numbered_neighbours,
)


class MegatronFiles(TokenFormat):
    name = "megatron"
    suffix = ".bin"

    settings = ("labels",)
    mask_dtype = "<i4"

    def mask_of(self, location: str) -> str | None:
        return megatron.labels_of(location)

    def companions(self, location: str) -> list[str]:
        labels = megatron.labels_of(location)
        return [
            megatron.index_of(location),
            *([labels, megatron.index_of(labels)] if labels else []),
        ]

    def is_format_of(self, location: str, head: bytes) -> bool:
        return storage.exists(megatron.index_of(location))

    def read_range(self, location: str, wanted: ByteRange, head: bytes, size: int) -> StoredRange:
        with _open_index(index := megatron.index_of(location)) as file:
            return megatron.read_range(file, wanted, size, _file_name(index))


class OlmoFiles(TokenFormat):
    name = "olmo"
    suffix = ".npy"
    other_suffixes = (".bin",)  # nanoGPT's
    settings = ("dtype", "labels")
    states_dtype = False

    def mask_of(self, location: str) -> str | None:
        return olmo.mask_of(location)

    def companions(self, location: str) -> list[str]:
        return [*filter(None, [olmo.index_of(location), olmo.mask_of(location)])]

    def neighbours(self, location: str) -> list[str]:
        is_of_nanogpt = re.search(r"_(train|val)_\d{6}\.npy$", location)
        return numbered_neighbours(location) if is_of_nanogpt else []

    def is_format_of(self, location: str, head: bytes) -> bool:
        return True

    def read_array(self, location: str, wanted: ByteRange, size: int) -> StoredRange:
        with storage.open_stored(location, block_bytes=INDEX_BLOCK_BYTES) as file:
            dtype, first, length = olmo.read_header(file, size)
        if storage.exists(olmo.index_of(location)) or storage.exists(olmo.mask_of(location) or ""):
            raise BadFile("it has a NumPy header, and an index or a mask. Write it with `tofile`")
        if length:
            row_bytes = length * np.dtype(dtype).itemsize
            edges = range(first, size + 1, row_bytes)
            rows = starting_in(wanted, size, len(edges) - 1, edges.__getitem__)
            lengths = np.full(len(rows), length, np.int64)
            return StoredRange(edges[rows.start], edges[rows.stop], size, dtype, lengths, True)
        stop = size if wanted[1] is None else wanted[1]
        return StoredRange(max(wanted[0], first), stop, size, dtype, has_header=True)

    def read_range(self, location: str, wanted: ByteRange, head: bytes, size: int) -> StoredRange:
        if not storage.exists(index := olmo.index_of(location)):
            return StoredRange(wanted[0], size if wanted[1] is None else wanted[1], size, None)
        ends, name = _olmo_ends(index, storage.present_version(index)), _file_name(index)
        return range_by_ends(lambda a, b: ends[a:b], len(ends), wanted, size, name, olmo.ID_WIDTHS)


class NanotronFiles(TokenFormat):
    name = "nanotron"
    suffix = ".ds"
    settings = ("labels",)
    states_dtype = False

    def mask_of(self, location: str) -> str:
        return nanotron.mask_of(location)

    def companions(self, location: str) -> list[str]:
        return [of(location) for of in (nanotron.index_of, nanotron.mask_of, nanotron.metadata_of)]

    def is_format_of(self, location: str, head: bytes) -> bool:
        return storage.exists(nanotron.index_of(location))

    def stated_tokenizer(self, location: str) -> str | None:
        return self._metadata(location)[0]

    def read_range(self, location: str, wanted: ByteRange, head: bytes, size: int) -> StoredRange:
        with _open_index(index := nanotron.index_of(location)) as file:
            _, widths = self._metadata(location)
            return nanotron.read_range(file, wanted, size, _file_name(index), widths)

    def _metadata(self, location: str) -> tuple[str | None, tuple[int, ...]]:
        if not storage.exists(nanotron.metadata_of(location)):
            return None, nanotron.ID_WIDTHS
        with storage.open_stored(nanotron.metadata_of(location), seek=False) as file:
            return nanotron.read_metadata(file.read(INDEX_BLOCK_BYTES))


class LlmcFiles(TokenFormat):
    name = "llmc"
    suffix = ".bin"
    begins_with_delimiter = True

    def is_format_of(self, location: str, head: bytes) -> bool:
        return llmc.has_magic(head)

    def companions(self, location: str) -> list[str]:
        return [location.removesuffix(".bin") + ".bos.idx"]  # NeMo Automodel's, which is not needed

    def neighbours(self, location: str) -> list[str]:
        return numbered_neighbours(location)

    def read_range(self, location: str, wanted: ByteRange, head: bytes, size: int) -> StoredRange:
        start, stop = max(wanted[0], llmc.HEADER_BYTES), size if wanted[1] is None else wanted[1]
        return StoredRange(start, stop, size, llmc.dtype_of(head, size))


def _file_name(location: str) -> str:
    return location.rpartition("/")[2]


def _open_index(index: str) -> IO[bytes]:
    if not storage.exists(index):
        raise BadFile(f"its index {_file_name(index)} is missing. Copy it too, or mend `format:`")
    return storage.open_stored(index, block_bytes=INDEX_BLOCK_BYTES)


@lru_cache(maxsize=1)
def _olmo_ends(index: str, version: str) -> Integers:
    """Read a whole index. It cannot be entered in the middle, so it is kept for the next piece."""
    try:
        with storage.open_stored(index, seek=False) as file:
            return olmo.read_ends(file)
    except ValueError as error:
        raise BadFile(f"{_file_name(index)} is cut short or damaged ({error}). {CUT}") from None
