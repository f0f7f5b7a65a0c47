"""litdata's chunks for its `TokensLoader`, which litgpt reads. A folder for each split.

chunk-0-0.bin  an item for each row: its ids, uint16 or int32
index.json     the dtype, and each chunk's name, items, bytes and tokens
"""

import json
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from tokassets.exports import flat, item_files
from tokassets.exports.format import ExportManifest, Part
from tokassets.packings.settings import Packing
from tokassets.reading.stream import Columns, Stream
from tokassets.store.manifest import FileRecord

_TENSOR_CODES = {"uint16": 20, "int32": 16}
_ONE_LEAF = json.dumps([1, {"type": None, "context": None, "children_spec": []}])
_UNSET = (
    "chunk_bytes compression compression_batch_size compression_level encryption ipc_compression"
)


class Litdata(flat.FlatFormat):
    name = trainer = "litdata"
    schemes = ("s3", "gs")
    file_tokens = item_files.FILE_TOKENS

    @property
    def keeps_rows(self) -> bool:
        return True

    def file_names(self, part: Part) -> list[str]:
        return [f"{part.label}/chunk-0-{part.number}.bin"]

    def columns(self, stream: Stream) -> list[str]:
        return ["input_ids"]

    def write(self, windows: Iterable[Columns], paths: list[Path]) -> list[FileRecord]:
        runs = (
            (ids.values.astype(self.export.dtype, copy=False), np.diff(ids.bounds) * self.id_bytes)
            for ids in (window["input_ids"] for window in windows)
        )
        return [item_files.write_items(paths[0], runs)]

    def read(self, paths: list[Path]) -> Iterator[Columns]:
        offsets = item_files.item_starts(paths[0])
        starts, rests = np.divmod(offsets - offsets[0], self.id_bytes)
        if rests.any():
            raise ValueError("an item starts inside an id")
        for ids in flat.read_runs(paths[0], self.export.dtype, starts, int(offsets[0])):
            yield {"input_ids": ids}

    @classmethod
    def packing_notes(cls, packing: Packing | None) -> list[str]:
        extra = flat.extra_token_notes(packing, "litgpt", "train.max_seq_length")
        return super().packing_notes(packing) + extra

    def sidecars(self, manifest: ExportManifest) -> dict[str, bytes]:
        return {
            f"{label}/index.json": self._index(manifest, parts)
            for label, parts in manifest.by_label.items()
        }

    def _index(self, manifest: ExportManifest, parts: list[Part]) -> bytes:
        chunks = [
            {
                "chunk_bytes": manifest.files[part.files[0]].bytes,
                "chunk_size": part.amount.rows,
                "dim": part.tokens,
                "filename": part.files[0].rpartition("/")[2],
            }
            for part in parts
        ]
        config = dict.fromkeys(_UNSET.split()) | {
            "chunk_size": self.file_tokens[1],
            "data_format": [f"no_header_tensor:{_TENSOR_CODES[self.export.dtype]}"],
            "data_spec": _ONE_LEAF,
            "item_loader": "TokensLoader",
            "types": "tensor",
        }
        return json.dumps({"chunks": chunks, "config": config}, sort_keys=True).encode()

    def usage(self, manifest: ExportManifest, folder: str) -> list[str]:
        size = self.export.block_tokens
        held = manifest.first_holdout
        flags = f"--data LitData --data.data_path {shlex.quote(folder)}"
        flags += f" --data.split_names '[train,{held or 'train'}]'"
        return [
            "from litdata import StreamingDataset, TokensLoader",
            f"loader = TokensLoader(block_size={size or 'length + 1'})",
            f"dataset = StreamingDataset({f'{folder}/train'!r}, item_loader=loader)",
            f"# litgpt: {flags}" + (f" --train.max_seq_length {size - 1}" if size else ""),
            *([] if held else ["# With no holdout, litgpt validates on the training data."]),
            flat.supply_note(manifest),
            *flat.other_splits(manifest, held),
        ]
