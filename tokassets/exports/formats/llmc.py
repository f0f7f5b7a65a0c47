"""The `.bin` files of llm.c, modded-nanogpt and NeMo Automodel."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from tokassets.base.settings import Settings
from tokassets.exports import flat
from tokassets.exports.format import Export, ExportManifest, Part, PartWindows
from tokassets.layouts import llmc
from tokassets.packings.settings import Packing
from tokassets.reading.stream import Columns, Stream
from tokassets.store.manifest import FileRecord

_SPEEDRUN_DELIMITER = 50256
_SPEEDRUN_VALIDATION_TOKENS = 10_485_760


class LlmcExport(Export, Settings):
    """Files for llm.c, modded-nanogpt or NeMo Automodel."""

    header: Literal["llmc", "automodel"] = Field(
        "llmc", description="Files get this header. Automodel reads llm.c's only with 16-bit ids."
    )


class Llmc(flat.FlatFormat):
    name = "llmc"
    trainer = "llm.c"
    settings_type = LlmcExport
    file_tokens = (1 << 18, 10**8)

    @property
    def keeps_rows(self) -> bool:
        return self.export.block_tokens is not None

    @property
    def _is_automodels(self) -> bool:
        return self.export.options.get("header") == "automodel"

    def _prefix(self, label: str) -> str:
        return f"{self.export.name}_{label.replace('validation', 'val', 1)}"

    def file_names(self, part: Part) -> list[str]:
        return [f"{self._prefix(part.label)}_{part.number + (part.split == 'train'):06}.bin"]

    def columns(self, stream: Stream) -> list[str]:
        return ["input_ids"]

    def _header(self, tokens: int) -> NDArray[Any]:
        return llmc.header(tokens, self.id_bytes, for_automodel=self._is_automodels)

    def write(self, windows: PartWindows, paths: list[Path]) -> list[FileRecord]:
        with flat.HashedFile(paths[0]) as file:
            file.write(self._header(windows.part.tokens))
            for window in windows:
                file.write(window["input_ids"].values.astype(self.export.dtype, copy=False))
        return [file.record]

    def read(self, paths: list[Path]) -> Iterator[Columns]:
        tokens = (paths[0].stat().st_size - llmc.HEADER_BYTES) // self.id_bytes
        if not np.array_equal(
            np.fromfile(paths[0], "<i4", llmc.HEADER_BYTES // 4), self._header(tokens)
        ):
            raise ValueError("its header does not agree with its size and its ids")
        starts = flat.every(self.export.block_tokens or self.window_tokens, tokens)
        for ids in flat.read_runs(paths[0], self.export.dtype, starts, llmc.HEADER_BYTES):
            yield {"input_ids": ids}

    @classmethod
    def packing_notes(cls, packing: Packing | None) -> list[str]:
        if packing is None or packing.method == "whole":
            return super().packing_notes(packing)
        return [
            f"These blocks stay aligned only with llm.c's -t {packing.seq_len}, where the last "
            "label of each comes from the next block, or with Automodel's "
            f"`seq_len: {packing.seq_len - 1}`."
        ]

    def mixture_notes(self) -> list[str]:
        mixture = self.export.mixture
        if mixture.begin is None:
            return [
                "llm.c's files have the delimiter before each document, and this mixture puts none "
                "there; a reader that finds documents by it will misplace or miss them. Give the "
                "mixture `begin_document: eos` and `end_document: null`."
            ]
        if mixture.begin == mixture.end:
            return [
                "The delimiter is both before and after each document, so a reader that finds "
                "documents by it will see an empty one between every two. Give the mixture "
                "`end_document: null`."
            ]
        if mixture.has_chats or mixture.has_remainders:
            return [
                "Chats, and the remainders of partly read documents, have no delimiter before "
                "them, so a reader that finds documents by it will join each to the one before."
            ]
        return []

    def usage(self, manifest: ExportManifest, folder: str) -> list[str]:
        splits = manifest.by_label
        globs = {label: f"{folder}/{self._prefix(label)}_??????.bin" for label in splits}
        held = manifest.first_holdout or "train"
        train, val = shlex.quote(globs["train"]), shlex.quote(globs[held])
        if self._is_automodels:
            lines = ["# NeMo Automodel's NanogptDataset", f"--dataset.file_pattern {train}"]
            if held != "train":
                lines.append(f"--validation_dataset.file_pattern {val}")
        else:
            program = "train_gpt2.py" if self.id_bytes == 2 else "train_llama3.py"
            lines = [f"python {program} --input_bin {train}"]
            if held != "train":
                lines[0] += f" --input_val_bin {val}"
            lines += self._other_readers(splits["train"], splits[held] if held != "train" else [])
        if not self.export.block_tokens:
            lines.append(flat.TAILS_ARE_DROPPED)
        others = [self._prefix(label) for label in splits if label not in ("train", held)]
        return lines + (
            [f"# Beside them: {flat.listed(f'{o}_*' for o in others)}"] if others else []
        )

    def _other_readers(self, train: list[Part], validation: list[Part]) -> list[str]:
        if self.id_bytes > 2:
            return ["# The C trainers read no 32-bit ids, and Automodel needs `header: automodel`."]
        needs = {
            f"the delimiter {_SPEEDRUN_DELIMITER} before each document": (
                self.export.mixture.begin == _SPEEDRUN_DELIMITER
            ),
            "two training files": len(train) > 1,
            f"a holdout above {_SPEEDRUN_VALIDATION_TOKENS:,} tokens": (
                sum(part.tokens for part in validation) > _SPEEDRUN_VALIDATION_TOKENS
            ),
        }
        unmet = ", ".join(need for need, is_met in needs.items() if not is_met)
        return [f"# modded-nanogpt would also need {unmet}."] if unmet else []
