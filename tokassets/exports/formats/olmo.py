"""OLMo-core's arrays, in a folder for each split. `dataset.json` says how wide an id is."""

import gzip
import io
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import ClassVar

import numpy as np
import orjson

from tokassets.base.arrays import starts_of
from tokassets.exports import flat
from tokassets.exports.format import ExportManifest, Part
from tokassets.exports.span_columns import DOCUMENT_LENGTHS
from tokassets.layouts import olmo
from tokassets.reading.stream import IGNORED_LABEL, Column, Columns
from tokassets.store.manifest import FileRecord

DATASET = "dataset.json"


class Olmo(flat.FlatFormat):
    name = "olmo"
    trainer = "OLMo-core"
    schemes = ("s3", "gs")
    keeps_mask = reads_eos = True
    media_types: ClassVar = {".gz": "application/gzip"}

    def file_names(self, part: Part) -> list[str]:
        number = str(part.number).zfill(max(4, len(str(part.count - 1))))
        ids = f"{part.label}/{olmo.data_name(number)}"
        if self.export.has_labels:
            return [ids, str(olmo.mask_of(ids)), olmo.index_of(ids)]
        return [ids, olmo.index_of(ids)]

    def write(self, windows: Iterable[Columns], paths: list[Path]) -> list[FileRecord]:
        lengths = []
        with ExitStack() as stack:
            files = [stack.enter_context(flat.HashedFile(path)) for path in paths[:-1]]
            for window in windows:
                files[0].write(window["input_ids"].values.astype(self.export.dtype, copy=False))
                if self.export.has_labels:
                    files[1].write(window["labels"].values != IGNORED_LABEL)
                lengths.append(window[DOCUMENT_LENGTHS].values)
        packed = io.BytesIO()
        with gzip.GzipFile("", "wb", 1, packed, mtime=0) as file:
            file.write(olmo.index_text(starts_of(np.concatenate(lengths))))
        return [*(file.record for file in files), flat.written(paths[-1], packed.getvalue())]

    def read(self, paths: list[Path]) -> Iterator[Columns]:
        with paths[-1].open("rb") as index:
            starts = self.row_starts(np.append(0, olmo.read_ends(index)))
        runs = flat.read_runs(paths[0], self.export.dtype, starts)
        if not self.export.has_labels:
            yield from ({"input_ids": ids} for ids in runs)
            return
        for ids, mask in zip(runs, flat.read_runs(paths[1], "uint8", starts), strict=True):
            if mask.values.max() > 1:
                raise ValueError("its mask has a byte that is neither 0 nor 1")
            labels = np.where(mask.values, ids.values.astype(np.int32), IGNORED_LABEL)
            yield {"input_ids": ids, "labels": Column(labels, ids.bounds)}

    def mixture_notes(self) -> list[str]:
        return [
            f"{note} `use_array_if_local=False` makes its packed data set read the true "
            "boundaries, but `generate_doc_lengths` still goes by EOS."
            for note in flat.eos_notes(self.export, "OLMo-core ends a document")
        ]

    def sidecars(self, manifest: ExportManifest) -> dict[str, bytes]:
        facts = {
            "dtype": f"uint{8 * self.id_bytes}",
            "vocab_size": self.export.tokenizer.max_id + 1,
            "eos_token_id": self.export.eos,
        }
        return {DATASET: orjson.dumps(facts, option=orjson.OPT_INDENT_2)}

    def usage(self, manifest: ExportManifest, folder: str) -> list[str]:
        packing, is_masked = self.export.packing, self.export.has_labels
        is_packed = is_masked and not self.export.block_tokens  # by OLMo, which cuts no document
        kind = "NumpyPackedFSLDatasetConfig" if is_packed else "NumpyFSLDatasetConfig"
        ids = f"{folder}/train/{olmo.data_name('*')}"
        masks = olmo.mask_of(ids)
        length: int | str = "length"
        if packing:
            length = 1 << (packing.seq_len - 1).bit_length() if is_packed else packing.seq_len
        settings = [
            f"tokenizer=tokenizer, sequence_length={length}",
            *([f"label_mask_paths=[{masks!r}]"] if is_masked else []),
            *(["use_array_if_local=False"] if is_packed else []),
            f"dtype=NumpyDatasetDType.uint{8 * self.id_bytes}, work_dir=work_dir",
        ]
        return [
            f"from olmo_core.data import NumpyDatasetDType, {kind}",
            f"dataset = {kind}.glob(",
            *(f"    {setting}," for setting in (repr(ids), *settings)),
            ").build()",
            "# sequence_length must be a power of 2, and a longer document is truncated."
            if is_packed
            else flat.supply_note(manifest),
            *flat.other_splits(manifest),
        ]
