"""Megatron's indexed data set: a `.bin` of ids end to end, and its `.idx`.

    MAGIC, version (u64), dtype code (u8), sequences S (u64), documents + 1 (u64),
    lengths (i32[S]), byte offsets (i64[S]), document boundaries (i64[S + 1])

Each row is one sequence and one document.
"""

import shlex
import struct
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from tokassets.core.errors import without_credentials
from tokassets.core.manifest import Amount, FileRecord
from tokassets.core.pool import Pool
from tokassets.core.store import Store
from tokassets.exports.flat import HashedFile, read_runs
from tokassets.exports.format import ExportFormat, ExportManifest, Part
from tokassets.packings.manifest import Packing
from tokassets.rows.disk_arrays import Spill, chunks, numbers_in
from tokassets.rows.spans import starts_of
from tokassets.rows.stream import Columns

DATA_ARGS = "data_args.json"
_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")
_DTYPE_CODES = {"int32": 4, "uint16": 8}
_SECONDS_A_ROW = 1.5e-8  # to check an index
_Lengths = Callable[[slice], NDArray[Any]]


def _index_of(lengths: _Lengths, count: int, dtype: str) -> Iterator[NDArray[Any]]:
    """An index, a chunk at a time."""
    yield np.frombuffer(_HEADER.pack(_MAGIC, 1, _DTYPE_CODES[dtype], count, count + 1), np.uint8)
    yield from (lengths(chunk).astype("<i4") for chunk in chunks(count))
    before = 0
    for chunk in chunks(count):
        starts = before + starts_of(lengths(chunk))
        yield (starts[:-1] * np.dtype(dtype).itemsize).astype("<i8")
        before = starts[-1]
    yield from (numbers_in(chunk).astype("<i8") for chunk in chunks(count + 1))


def encode_index(lengths: NDArray[Any], dtype: str) -> bytes:
    return b"".join(part.tobytes() for part in _index_of(lengths.__getitem__, len(lengths), dtype))


def _lengths_in(index: Path, chunk: slice) -> NDArray[Any]:
    return np.fromfile(
        index, "<i4", chunk.stop - chunk.start, offset=_HEADER.size + 4 * chunk.start
    )


def checked_index(index: Path, bin_bytes: int) -> tuple[Amount, str]:
    """Its rows and its dtype, if it is well formed and covers exactly `bin_bytes`."""
    with index.open("rb") as file:
        if len(header := file.read(_HEADER.size)) < _HEADER.size:
            raise ValueError("the index is cut short")
        _, _, code, count, _ = _HEADER.unpack(header)
        dtype = next((name for name, known in _DTYPE_CODES.items() if known == code), None)
        if dtype is None or index.stat().st_size != _HEADER.size + 20 * count + 8:
            raise ValueError("the index's header does not agree with its size")
        file.seek(0)
        lengths = partial(_lengths_in, index)
        if any((lengths(chunk) <= 0).any() for chunk in chunks(count)) or any(
            file.read(due.nbytes) != due.tobytes() for due in _index_of(lengths, count, dtype)
        ):
            raise ValueError("the index's offsets do not agree with its lengths")
    tokens = sum(int(lengths(chunk).sum()) for chunk in chunks(count))
    if (covered := tokens * np.dtype(dtype).itemsize) != bin_bytes:
        raise ValueError(f"the index covers {covered:,} bytes, and the data has {bin_bytes:,}")
    return Amount(count, tokens), dtype


def index_agrees_with_data(root: Store, at: str, export: ExportManifest, pool: Pool) -> str | None:
    """Each `.idx` is well formed, and covers exactly its `.bin` and its rows."""
    sizes = root.sizes(at)
    tasks = [(part, sizes.get(f"{part.stem}.bin", 0)) for part in export.details.parts]
    checking = pool.for_job_of(export.ledger.written.rows * _SECONDS_A_ROW)
    problems = checking.map(partial(_check, root, at), tasks)
    return next(filter(None, problems), None)


def _check(root: Store, folder: str, task: tuple[Part, int]) -> str | None:
    part, bin_bytes = task
    name = f"{folder}/{part.stem}.idx"
    try:
        with root.reading(name) as index:
            amount, _ = checked_index(index, bin_bytes)
        if amount != part.amount:
            raise ValueError("it does not hold the rows that the manifest lists")
    except ValueError as error:
        return f"{root.location(name)}: {error}. Delete it and build again."
    return None


class Megatron(ExportFormat):
    name = "megatron"
    dtypes = ("uint16", "int32")
    # Megatron cannot sample from a prefix shorter than its context.
    file_tokens = (1 << 18, 1 << 30)
    window_tokens = 1 << 22
    checks = (index_agrees_with_data,)

    def file_names(self, part: Part) -> list[str]:
        return [f"{part.stem}.bin", f"{part.stem}.idx"]

    def write(self, windows: Iterable[Columns], paths: list[Path]) -> list[FileRecord]:
        lengths = Spill(np.int32)
        with HashedFile(paths[0]) as file:
            for window in windows:
                file.write(window["input_ids"].values.astype(self.export.dtype, copy=False))
                lengths.append(np.diff(window["input_ids"].bounds))
        with HashedFile(paths[1]) as index:
            for values in _index_of(lengths.read, len(lengths), self.export.dtype):
                index.write(values)
        return [file.record, index.record]

    def read(self, paths: list[Path]) -> Iterator[Columns]:
        amount, dtype = checked_index(paths[1], paths[0].stat().st_size)
        lengths = _lengths_in(paths[1], slice(0, amount.rows))
        for ids in read_runs(paths[0], dtype, starts_of(lengths)):
            yield {"input_ids": ids}

    @classmethod
    def warnings(cls, packing: Packing | None) -> list[str]:
        if packing is None:
            return []
        if packing.method == "whole":
            return [
                "Megatron's GPTDataset joins and re-cuts whatever it is given, which undoes "
                f"`whole`. Export the mixture {packing.mixture!r} instead."
            ]
        return [
            "Megatron's GPTDataset reshuffles these blocks, and keeps them aligned only with "
            f"--seq-length {packing.seq_len}; the last label of each then comes from "
            "another block."
        ]

    def located(self, root: Store, folder: str, manifest: ExportManifest) -> dict[str, bytes]:
        """For `--per-split-data-args-path`.

        Without weights Megatron reads a blend at most once, which training may outlast. With
        them it needs a number of samples, which `--full-validation` does not give. With
        `--multiple-validation-sets`, each prefix of `valid` is a set of its own.
        """
        blends: dict[str, list[str]] = {}
        for part in manifest.details.parts:
            if part.epoch == 0:
                prefix = without_credentials(root.location(f"{folder}/{part.stem}"))
                weight = [str(part.tokens)] if part.split == "train" else []
                blends.setdefault("train" if weight else "valid", []).extend([*weight, prefix])
        arguments = {"train": blends["train"], "valid": blends.get("valid"), "test": None}
        return {DATA_ARGS: orjson.dumps(arguments, option=orjson.OPT_INDENT_2)}

    def located_names(self, manifest: ExportManifest) -> dict[str, bool]:
        return {DATA_ARGS: True}

    def usage(self, manifest: ExportManifest, folder: str) -> list[str]:
        flag = f"--per-split-data-args-path {shlex.quote(f'{folder}/{DATA_ARGS}')}"
        return [flag + "  # copy that file to a disk first" * ("://" in folder)]
