"""MosaicML's shards, with the one column that llm-foundry reads. A folder for each split.

    shard.00000.mds  its config as JSON, then an item for each row: its bytes (u32), and its value
    index.json       each shard's config, name, samples and bytes

`tokens` is 4 + c as a byte, the count of ids in 2 ** c bytes, and the ids. A mixture with chats has
`turns` instead: JSON, in which a turn's `input_ids` are not trained, and its `labels` follow them
and are. llm-foundry's collator fails on a last turn with no `labels`, so the ids after a chat's
last trained one go under a key that it does not read.
"""

import json
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from tokassets.base.arrays import Integers, starts_of
from tokassets.exports import flat, item_files
from tokassets.exports.format import ExportFormat, ExportManifest, Part
from tokassets.packings.settings import Packing
from tokassets.reading.stream import IGNORED_LABEL, Column, Columns, Stream
from tokassets.store.manifest import FileRecord

_TURN_KEYS = ("input_ids", "labels", "trailing_ids")
_ROWS_AT_ONCE = 1024
_UNREADABLE = (orjson.JSONDecodeError, AttributeError, TypeError, OverflowError)


class Mds(ExportFormat):
    name = "mds"
    trainer = "llm-foundry"
    schemes = ("s3", "gs")
    keeps_mask = reads_eos = True
    dtypes = ("int32", "uint16")  # llm-foundry's own files are int32
    file_tokens = item_files.FILE_TOKENS

    @property
    def _has_turns(self) -> bool:
        """Whether rows mark turns.

        Chats in a packing are trained throughout, as `refusal` ensures.
        """
        return self.export.mixture.has_chats and self.export.packing is None

    @property
    def own_columns(self) -> list[str]:
        return ["turns" if self._has_turns else "tokens"]

    @property
    def _config(self) -> dict[str, Any]:
        return {
            "column_encodings": ["json" if self._has_turns else f"ndarray:{self.export.dtype}"],
            "column_names": self.own_columns,
            "column_sizes": [None],
            "compression": None,
            "format": "mds",
            "hashes": [],
            "size_limit": None,
            "version": 2,
        }

    def file_names(self, part: Part) -> list[str]:
        return [f"{part.label}/shard.{part.number:05}.mds"]

    def columns(self, stream: Stream) -> list[str]:
        return ["input_ids", "labels"] if self._has_turns else ["input_ids"]

    def write(self, windows: Iterable[Columns], paths: list[Path]) -> list[FileRecord]:
        return [item_files.write_items(paths[0], map(self._items, windows), _json(self._config))]

    def _items(self, window: Columns) -> tuple[NDArray[np.uint8], Integers]:
        ids = window["input_ids"].values.astype(self.export.dtype, copy=False)
        bounds = window["input_ids"].bounds
        values: list[bytes | memoryview]
        if self._has_turns:
            is_trained = window["labels"].values != IGNORED_LABEL
            values = [_turns(ids[a:b], is_trained[a:b]) for a, b in pairwise(bounds.tolist())]
            heads = [len(value).to_bytes(4, "little") for value in values]
        else:
            content = ids.view(np.uint8).data
            values = [content[a:b] for a, b in pairwise((bounds * ids.itemsize).tolist())]
            heads = [_head(count, ids.itemsize) for count in np.diff(bounds).tolist()]
        joined = b"".join(chain.from_iterable(zip(heads, values, strict=True)))
        return np.frombuffer(joined, np.uint8), np.add([*map(len, heads)], [*map(len, values)])

    def read(self, paths: list[Path]) -> Iterator[Columns]:
        starts = item_files.item_starts(paths[0], _json(self._config)).tolist()
        content = memoryview(paths[0].read_bytes())
        for first in range(0, len(starts) - 1, _ROWS_AT_ONCE):
            edges = pairwise(starts[first : first + _ROWS_AT_ONCE + 1])
            rows = [self._row(content[start:stop]) for start, stop in edges]
            bounds = starts_of(np.array([len(row["input_ids"]) for row in rows]))
            yield {n: Column(np.concatenate([row[n] for row in rows]), bounds) for n in rows[0]}

    def _row(self, item: memoryview) -> dict[str, NDArray[Any]]:
        value = item[4:]
        if not value or int.from_bytes(item[:4], "little") != len(value):
            raise ValueError("a sample's size does not agree with the offsets")
        if self._has_turns:
            return _stitched(value)
        shape_bytes = 1 + 2 ** (value[0] & 3)
        ids = np.frombuffer(value[shape_bytes:], self.export.dtype)
        if item[: 4 + shape_bytes] != _head(len(ids), ids.itemsize):
            raise ValueError("a sample's shape does not agree with its size")
        return {"input_ids": ids}

    @classmethod
    def refusal(cls, packing: Packing | None, needs_mask: bool) -> str | None:
        if packing and needs_mask:
            return (
                "llm-foundry takes a mask only as the `turns` of one chat, and packs them by its "
                f"own `packing_ratio`; write `from: {packing.mixture}`"
            )
        if packing and packing.pad_multiple > 1:
            return "`tokens` has no mask, so the padding would be trained; remove `pad_multiple`"
        return None

    def mixture_notes(self) -> list[str]:
        if self.export.packing or self._has_turns:
            return []
        return [
            "llm-foundry cuts each row to its `max_seq_len`, so the rest of a longer document is "
            "never trained. Export a packing whose `seq_len` is that length."
        ]

    def sidecars(self, manifest: ExportManifest) -> dict[str, bytes]:
        def entry(part: Part) -> dict[str, Any]:
            [name] = part.files
            file = {"basename": name.rpartition("/")[2], "bytes": manifest.files[name].bytes}
            facts = {"raw_data": file | {"hashes": {}}, "samples": part.amount.rows}
            return self._config | facts | {"zip_data": None}

        return {
            f"{label}/index.json": _json({"shards": [*map(entry, parts)], "version": 2})
            for label, parts in manifest.by_label.items()
        }

    def usage(self, manifest: ExportManifest, folder: str) -> list[str]:
        place = f"local: {json.dumps(folder)}"
        if "://" in folder:  # it trusts whatever is in `local`, so no other build may share that
            place = f"remote: {json.dumps(folder)}, local: mds-{manifest.fingerprint}"
        lines = ["# llm-foundry's config", *self._loader("train_loader", place, "train")]
        if held := manifest.first_holdout:
            lines += self._loader("eval_loader", place, held)
        if self._has_turns:
            lines.append(
                "# It cuts a chat at max_seq_len. Where a chat's last trained id is not "
                f"{self.export.eos}, the EOS, it adds one and trains on it."
            )
        return lines + flat.other_splits(manifest, held)

    def _loader(self, name: str, place: str, split: str) -> list[str]:
        length = self.export.packing.seq_len if self.export.packing else "${max_seq_len}"
        # With `local` alone, `finetuning` would look for a Hugging Face data set.
        settings = [f"streams: {{data: {{{place}, split: {split}}}}}", f"max_seq_len: {length}"]
        if self._has_turns:
            settings += [
                "decoder_only_format: true",
                "target_prompts: none",
                "target_responses: all  # by default it trains only on a chat's last reply",
                *(["packing_ratio: auto  # or each chat is padded"] if split == "train" else []),
            ]
        return [
            f"{name}:",
            f"  name: {'finetuning' if self._has_turns else 'text'}",
            "  drop_last: false",
            "  num_workers: 1",
            "  dataset:",
            *(f"    {setting}" for setting in settings),
        ]


def _json(content: dict[str, Any]) -> bytes:
    return json.dumps(content, sort_keys=True).encode()


@lru_cache(1 << 14)
def _head(count: int, id_bytes: int) -> bytes:
    """Return all of an item that comes before its ids."""
    code = (count >= 2**8) + (count >= 2**16)
    shape = (count << 8 | 4 | code).to_bytes(1 + 2**code, "little")
    return (len(shape) + count * id_bytes).to_bytes(4, "little") + shape


def _turns(ids: NDArray[Any], is_trained: NDArray[np.bool_]) -> bytes:
    # Runs that are by turns untrained and trained. The first and the last may be empty.
    *runs, trailing = np.split(ids, np.flatnonzero(np.diff(is_trained, prepend=0, append=0)))
    pairs = [*zip(runs[::2], runs[1::2], strict=True)] or [(trailing, trailing[:0])]
    turns = [dict(zip(_TURN_KEYS, pair, strict=False)) for pair in pairs]
    if runs and len(trailing):
        turns[-1][_TURN_KEYS[-1]] = trailing
    return orjson.dumps(turns, option=orjson.OPT_SERIALIZE_NUMPY)


def _stitched(turns: memoryview) -> dict[str, NDArray[Any]]:
    try:
        runs = [
            (np.array(turn.get(key, []), np.int64), key == "labels")
            for turn in orjson.loads(turns)
            for key in _TURN_KEYS
        ]
        ids = np.concatenate([run for run, _ in runs])
    except _UNREADABLE as error:
        raise ValueError(f"a sample's turns cannot be read ({error})") from error
    is_trained = np.repeat([trains for _, trains in runs], [len(run) for run, _ in runs])
    return {"input_ids": ids, "labels": np.where(is_trained, ids, IGNORED_LABEL)}
