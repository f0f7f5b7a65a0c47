"""Megatron's indexed data set. Each row is one sequence and one document."""

import shlex
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import orjson

from tokassets.base.arrays import starts_of
from tokassets.base.redaction import without_credentials
from tokassets.compute.disk_arrays import Spill
from tokassets.compute.pool import Pool
from tokassets.exports.flat import HashedFile, listed, read_runs
from tokassets.exports.format import ExportFormat, ExportManifest, Part
from tokassets.layouts.megatron import checked_index, index_parts, lengths_in
from tokassets.packings.settings import Packing
from tokassets.reading.stream import Columns
from tokassets.store.files import Store
from tokassets.store.manifest import FileRecord

DATA_ARGS = "data_args.json"
_SECONDS_A_ROW = 1.5e-8  # to check an index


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
    trainer = "Megatron"
    schemes = ("s3",)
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
            for values in index_parts(lengths.read, len(lengths), self.export.dtype):
                index.write(values)
        return [file.record, index.record]

    def read(self, paths: list[Path]) -> Iterator[Columns]:
        amount, dtype = checked_index(paths[1], paths[0].stat().st_size)
        lengths = lengths_in(paths[1], slice(0, amount.rows))
        for ids in read_runs(paths[0], dtype, starts_of(lengths)):
            yield {"input_ids": ids}

    @classmethod
    def packing_notes(cls, packing: Packing | None) -> list[str]:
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
        """Return the file for `--per-split-data-args-path`.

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
        data_args, lines = f"{folder}/{DATA_ARGS}", []
        flags = ["--data-cache-path ./megatron-cache"]  # `trace` and `after` need its files
        if "://" in folder:
            lines.append(f"# Copy {data_args} to ./{manifest.fingerprint}.json first.")
            data_args = f"./{manifest.fingerprint}.json"
            flags.append("--object-storage-cache-path ./megatron-indexes --no-mmap-bin-files")
        if len(manifest.holdouts) > 1:
            flags.append("--multiple-validation-sets")
        # Without the first, it stops when it has read the validation once.
        flags.append("--full-validation" if manifest.holdouts else "--eval-iters 0")
        flags.append("--eval-interval 1000")  # it fails without, even with nothing to evaluate
        lines.append(" ".join(["--per-split-data-args-path", shlex.quote(data_args), *flags]))
        return lines + _remarks(manifest)


def spare_samples(train: Sequence[Part]) -> int:
    """Return by how many samples a run must fall short of the tokens, to repeat none.

    Each file loses a part of a sample, and the blend may draw one more from it than its share.
    """
    tokens = [part.tokens for part in train]
    return -(-2 * sum(tokens) // min(tokens))


def _remarks(manifest: ExportManifest) -> list[str]:
    train = manifest.by_label["train"]
    remarks = [
        f"# Train on {spare_samples(train):,} samples fewer than its "
        f"{sum(part.tokens for part in train):,} tokens fill, or a second epoch begins."
    ]
    if len(manifest.holdouts) > 1:
        sets = (part.split for part in manifest.details.parts if part.split != "train")
        remarks.append(f"# The validation sets are, in order: {listed(sets)}")
    if earlier := manifest.settings.earlier_stages:
        remarks.append(
            f"# It follows {earlier[-1].name}. Add its first step to "
            "--phase-transition-iterations, and give --train-samples: Megatron fails with "
            "--train-iters."
        )
    return remarks
