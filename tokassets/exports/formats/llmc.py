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

# By the bytes of an id: the script that reads such files, and how many ids its model has.
_PROGRAMS = {2: ("train_gpt2.py", 50_257), 4: ("train_llama3.py", 128_256)}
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
            delimiter = "eos" if self.id_bytes == 2 else "bos"  # GPT-2's, and Llama 3's
            return [
                "llm.c's files have the delimiter before each document, and this mixture puts none "
                "there; a reader that finds documents by it will misplace or miss them. Give the "
                f"mixture `begin_document: {delimiter}` and `end_document: null`."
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
        held = manifest.first_holdout
        train, val = (
            f"{folder}/{self._prefix(label)}_??????.bin" for label in ("train", held or "train")
        )
        if self._is_automodels:
            lines = ["# NeMo Automodel's NanogptDataset"]
            lines.append(f"--dataset.file_pattern {shlex.quote(train)}")
            if held:
                lines.append(f"--validation_dataset.file_pattern {shlex.quote(val)}")
        else:
            lines = self._own_lines(train, val if held else None)
            if self.id_bytes == 2:
                lines += self._speedrun_lines(manifest, train, val)
        lines.append(flat.supply_note(manifest))
        others = [self._prefix(one) for one in manifest.by_label if one not in ("train", held)]
        if others:
            lines.append(f"# Beside them: {flat.listed(f'{other}_*' for other in others)}")
        return lines

    def _own_lines(self, train: str, val: str | None) -> list[str]:
        program, ids = _PROGRAMS[self.id_bytes]
        # By default it trains on its first batch for ever, and never validates.
        words = ["python", program, "--input_bin", train, "--overfit_single_batch", "0"]
        if val:
            words += ["--input_val_bin", val, "--val_loss_every", "250"]
        lines = [shlex.join(words)]
        if (max_id := self.export.tokenizer.max_id) >= ids:
            lines.append(f"# Its model has {ids:,} ids. Raise its `vocab_size` to {max_id + 1:,}.")
        if self.id_bytes > 2:
            lines.append(
                "# The C trainers read no 32-bit ids, and Automodel needs `header: automodel`."
            )
        return lines

    def _speedrun_lines(self, manifest: ExportManifest, train: str, val: str) -> list[str]:
        validation = manifest.by_label.get(manifest.first_holdout or "", [])
        needs = {
            f"the delimiter {_SPEEDRUN_DELIMITER} before each document": (
                self.export.mixture.begin == _SPEEDRUN_DELIMITER
            ),
            "two training files": len(manifest.by_label["train"]) > 1,
            f"a holdout above {_SPEEDRUN_VALIDATION_TOKENS:,} tokens": (
                sum(part.tokens for part in validation) > _SPEEDRUN_VALIDATION_TOKENS
            ),
        }
        if unmet := ", ".join(need for need, is_met in needs.items() if not is_met):
            return [f"# modded-nanogpt would also need {unmet}."]
        return [
            "# modded-nanogpt has no flag for files. In `Hyperparameters` of its train_gpt.py:",
            f"#   train_files: str = {train!r}",
            f"#   val_files: str = {val!r}",
            "# It trains only on the start of each document, up to its longest sequence.",
        ]
