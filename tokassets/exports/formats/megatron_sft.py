"""Megatron-Bridge's packed Parquet: a row is a pack of examples. A folder for each split.

Bridge takes all but an example's last token as its inputs, and all but its first as its labels.
So the mask is that of the next token, and it is the length less one that `pad_seq_to_mult` must
divide. A padded document therefore gets one more token here, which takes no position in the batch.
All padding is EOS, by which Bridge finds where an example really ends.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from tokassets.base.arrays import starts_of
from tokassets.exports import flat, parquet
from tokassets.exports.format import ExportFormat, ExportManifest, Part
from tokassets.exports.span_columns import DOCUMENT_LENGTHS, IS_PADDING
from tokassets.packings.settings import Packing
from tokassets.reading.stream import IGNORED_LABEL, Column, Columns, Stream

_COLUMNS = {
    "input_ids": "Token ids.",
    "loss_mask": "1 where the next token of the same example is trained.",
    "seq_start_id": "Where each example starts in the row.",
}


class MegatronSft(ExportFormat):
    name = "megatron_sft"
    trainer = "Megatron-Bridge"
    keeps_mask = reads_eos = True
    own_columns = tuple(_COLUMNS)
    media_types: ClassVar = {".parquet": parquet.MEDIA_TYPE}
    window_tokens = 1 << 17  # Bridge shuffles, and decodes a whole row group for each row

    @property
    def _multiple(self) -> int:
        return self.export.packing.pad_multiple if self.export.packing else 1

    @property
    def _pad(self) -> int | None:
        """The id of the padding, or None if nothing is padded."""
        if self.export.packing is None or self._multiple == 1:
            return None
        return self.export.packing.pad if self.export.eos is None else self.export.eos

    def file_names(self, part: Part) -> list[str]:
        return [f"{part.label}/{part.stem}.idx.parquet"]

    def columns(self, stream: Stream) -> list[str]:
        return [
            "input_ids",
            "labels",
            DOCUMENT_LENGTHS,
            *([IS_PADDING] if self._multiple > 1 else []),
        ]

    def write(self, windows: Iterable[Columns], paths: list[Path]) -> None:
        parquet.write_lists(map(self._packs, windows), paths[0])

    def _packs(self, window: Columns) -> Columns:
        ids, is_trained = window["input_ids"].values, window["labels"].values != IGNORED_LABEL
        examples = window[DOCUMENT_LENGTHS]
        starts = starts_of(examples.values)
        if (pad := self._pad) is not None:
            ids = np.insert(np.where(window[IS_PADDING].values, pad, ids), starts[1:], pad)
            is_trained = np.insert(is_trained, starts[1:], False)
            starts += np.arange(len(starts))
        mask = np.roll(is_trained, -1)
        mask[starts[1:] - 1] = False
        bounds = starts[examples.bounds]
        within = starts[:-1] - np.repeat(bounds[:-1], np.diff(examples.bounds))
        return {
            "input_ids": Column(ids, bounds),
            "loss_mask": Column(mask, bounds),
            "seq_start_id": Column(within, examples.bounds),
        }

    def read(self, paths: list[Path]) -> Iterator[Columns]:
        return map(self._unpacked, parquet.read_lists(paths[0]))

    def _unpacked(self, packs: Columns) -> Columns:
        """Return the packing's columns, but with EOS as the padding and no first token trained."""
        if [*packs] != [*_COLUMNS]:
            raise ValueError("its columns are not those of an export")
        stored, mask, within = packs.values()
        ids, counts = stored.values, np.diff(within.bounds)
        starts = np.append(within.values + np.repeat(stored.bounds[:-1], counts), len(ids))
        if (np.diff(starts) <= 0).any() or not np.array_equal(starts[within.bounds], stored.bounds):
            raise ValueError("its examples do not start in order from the start of each row")
        lasts = starts[1:] - 1
        if not np.array_equal(mask.bounds, stored.bounds) or mask.values[lasts].any():
            raise ValueError("its mask is not that of the next token of each example")
        if not np.isin(mask.values, (0, 1)).all():
            raise ValueError("its mask has a value that is neither 0 nor 1")
        labels = np.where(np.roll(mask.values, 1), ids, IGNORED_LABEL)
        if (pad := self._pad) is not None:
            is_aligned = (np.diff(starts) - 1) % self._multiple == 0
            if not (is_aligned & (ids[lasts] == pad) & (labels[lasts] == IGNORED_LABEL)).all():
                raise ValueError(f"an example is not padded to a multiple of {self._multiple}")
            ids, labels = np.delete(ids, lasts), np.delete(labels, lasts)
            starts -= np.arange(len(starts))
        bounds = starts[within.bounds]
        return {"input_ids": Column(ids, bounds), "labels": Column(labels, bounds)}

    @classmethod
    def packing_notes(cls, packing: Packing | None) -> list[str]:
        if packing is not None:
            return []
        return [
            "Each row is one document, so nothing is packed, and Megatron-Bridge stops at one that "
            "is longer than its `packed_sequence_size`. Export a packing with `method: whole`."
        ]

    def mixture_notes(self) -> list[str]:
        if self.export.eos is not None:
            return []
        return ["Megatron-Bridge pads with EOS, and this tokenizer has none. Give it `eos`."]

    def croissant_records(self, manifest: ExportManifest) -> list[tuple[Any, Any]]:
        return [
            parquet.croissant_lists(label, f"{label}/*.parquet", _COLUMNS)
            for label in manifest.by_label
        ]

    def usage(self, manifest: ExportManifest, folder: str) -> list[str]:
        packing, held = self.export.packing, manifest.first_holdout
        settings = [
            f"packed_sequence_size={packing.seq_len if packing else 'length'}",
            f"packed_train_data_path={f'{folder}/train'!r}",
            *([f"packed_val_data_path={f'{folder}/{held}'!r}"] if held else []),
            f"pad_seq_to_mult={self._multiple}",
        ]
        return [
            "from megatron.bridge.data.packing.config import PackedSequenceSpecs",
            "specs = PackedSequenceSpecs(",
            *(f"    {setting}," for setting in settings),
            ")",
            "# Give it to GPTSFTDatasetConfig as offline_packing_specs, with "
            f"enable_offline_packing=True, do_validation={bool(held)}, do_test=False, the same "
            "seq_length, and an empty folder as dataset_root.",
            "# Leave answer_only_loss on, or the mask is not used.",
            *([f"# The tokenizer's eos_id must be {self._pad}."] if self._pad is not None else []),
            *flat.other_splits(manifest, held),
        ]
