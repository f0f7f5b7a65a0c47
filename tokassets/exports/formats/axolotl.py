"""A Hugging Face data set whose columns axolotl passes to the model as they are.

Axolotl reads no `seq_lengths`, and an `attention_mask` would let the documents of a block see each
other. So the files hold the batch itself: positions that restart, and labels that cross no edge.
"""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from tokassets.exports.format import ExportManifest
from tokassets.exports.formats.huggingface import HuggingFace
from tokassets.reading.spans import ranges
from tokassets.reading.stream import IGNORED_LABEL, Column, Columns


class Axolotl(HuggingFace):
    name = trainer = "axolotl"
    schemes = ()
    takes_layout = False
    own_columns = ("input_ids", "labels", "position_ids")

    @property
    def _serves_sae_lens(self) -> bool:
        return False

    def write(self, windows: Iterable[Columns], paths: list[Path]) -> None:
        super().write(map(_with_positions, windows), paths)

    def read(self, paths: list[Path]) -> Iterator[Columns]:
        for window in super().read(paths):
            if [*window] != [*self.own_columns]:
                raise ValueError("its columns are not those of an export")
            ids, labels, positions = window.values()
            starts = np.union1d(np.flatnonzero(positions.values == 0), positions.bounds)
            lengths = Column(np.diff(starts), np.searchsorted(starts, positions.bounds))
            plain = {"input_ids": ids, "labels": labels, "seq_lengths": lengths}
            yield plain  # its lengths are checked before they are used
            due = _with_positions(plain)
            if not all(np.array_equal(due[name].values, window[name].values) for name in due):
                raise ValueError("its positions or labels do not restart with each document")

    def usage(self, manifest: ExportManifest, folder: str) -> list[str]:
        def entries(labels: Iterable[str]) -> list[str]:
            return [f'- {{path: {json.dumps(folder)}, split: {one}, type: ""}}' for one in labels]

        held, packing = manifest.holdouts, self.export.packing
        return [
            "# axolotl's config",
            "datasets:",
            *entries(label for label in manifest.by_label if label not in held),
            *(["test_datasets:", *entries(held), "eval_strategy: epoch"] if held else []),
            *([f"sequence_len: {packing.seq_len}"] if packing else []),
            "num_epochs: 1",
            "shuffle_merged_datasets: false",
            "curriculum_sampling: true  # keeps their order",
            "skip_prepare_dataset: true",
            "sample_packing: false",
            "dataloader_drop_last: false",
        ]


def _with_positions(window: Columns) -> Columns:
    ids = window["input_ids"]
    lengths = window["seq_lengths"].values if "seq_lengths" in window else np.diff(ids.bounds)
    positions = ranges(np.zeros(len(lengths)), lengths)
    labels = window.get("labels", ids).values.astype(np.int32)
    labels[positions == 0] = IGNORED_LABEL
    bounds = ids.bounds
    return {
        "input_ids": ids,
        "labels": Column(labels, bounds),
        "position_ids": Column(positions, bounds),
    }
