"""datatrove's tokenized files, which nanotron reads. A folder for each split.

nanotron hands the tokenizer's name in the metadata to AutoTokenizer. A local tokenizer loads only
by its full path, so the export carries a copy, and the files that point at it have no checksum.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from tokassets.base.arrays import starts_of
from tokassets.base.errors import RecipeError
from tokassets.exports import flat
from tokassets.exports.format import TOKENIZER_FOLDER, ExportManifest, Part
from tokassets.exports.span_columns import DOCUMENT_LENGTHS
from tokassets.layouts import nanotron
from tokassets.packings.settings import Packing
from tokassets.reading.stream import Columns
from tokassets.store.files import Store
from tokassets.store.manifest import FileRecord


class Nanotron(flat.FlatFormat):
    name = trainer = "nanotron"
    schemes = ("s3",)
    reads_eos = True

    def file_names(self, part: Part) -> list[str]:
        data = f"{part.label}/{part.stem}.ds"
        return [data, nanotron.index_of(data)]

    def write(self, windows: Iterable[Columns], paths: list[Path]) -> list[FileRecord]:
        lengths = []
        with flat.HashedFile(paths[0]) as file:
            for window in windows:
                file.write(window["input_ids"].values.astype(self.export.dtype, copy=False))
                lengths.append(window[DOCUMENT_LENGTHS].values)
        ends = starts_of(np.concatenate(lengths))[1:].astype(nanotron.END)
        return [file.record, flat.written(paths[1], ends.tobytes())]

    def read(self, paths: list[Path]) -> Iterator[Columns]:
        starts = self.row_starts(np.append(0, np.frombuffer(paths[1].read_bytes(), nanotron.END)))
        for ids in flat.read_runs(paths[0], self.export.dtype, starts):
            yield {"input_ids": ids}

    @classmethod
    def packing_notes(cls, packing: Packing | None) -> list[str]:
        extra = flat.extra_token_notes(packing, cls.trainer, "sequence_length")
        return super().packing_notes(packing) + extra

    def mixture_notes(self) -> list[str]:
        return flat.eos_notes(self.export, "nanotron restarts positions")

    def tokenizer_files(self) -> Sequence[str]:
        return () if self.export.tokenizer.hub else ("tokenizer.json", "tokenizer_config.json")

    def _tokenizer_name(self, folder: str) -> str:
        """Return the tokenizer's name for the metadata.

        A URL would not load, so there it is the path from inside a copy of the export.
        """
        relative = TOKENIZER_FOLDER if "://" in folder else f"{folder}/{TOKENIZER_FOLDER}"
        if "|" in (name := self.export.tokenizer.hub or relative):
            raise RecipeError(
                f"nanotron cannot read a tokenizer's path with `|` in it, as {name} has. "
                f"Give export {self.export.name!r} another `to`."
            )
        return name

    def _metadata(self, manifest: ExportManifest, folder: str) -> dict[str, bytes]:
        name = self._tokenizer_name(folder)
        return {
            nanotron.metadata_of(part.files[0]): nanotron.metadata_text(
                name, self.id_bytes, part.tokens
            )
            for part in manifest.details.parts
        }

    def sidecars(self, manifest: ExportManifest) -> dict[str, bytes]:
        return {} if self.tokenizer_files() else self._metadata(manifest, "")

    def located(self, root: Store, folder: str, manifest: ExportManifest) -> dict[str, bytes]:
        return self._metadata(manifest, root.location(folder)) if self.tokenizer_files() else {}

    def located_names(self, manifest: ExportManifest) -> dict[str, bool]:
        return dict.fromkeys(self._metadata(manifest, "") if self.tokenizer_files() else (), True)

    def usage(self, manifest: ExportManifest, folder: str) -> list[str]:
        name, size = json.dumps(self._tokenizer_name(folder)), self.export.block_tokens
        is_far, earlier = "://" in folder, self.export.earlier_stages
        dataset = [f"dataset_folder: [{json.dumps(f'{folder}/train')}]"]
        if is_far:  # it reads the metadata only from a disk
            dataset += [
                f"tokenizer_name: {name}",
                f"vocab_size: {self.export.tokenizer.max_id + 1}",
                f"token_size_in_bytes: {self.id_bytes}",
            ]
        dataset.append("use_old_brrr_dataloader: true  # its newer one fails with datatrove 0.10.1")
        lines = ["# nanotron's config", f"tokenizer: {{tokenizer_name_or_path: {name}}}"]
        if is_far and self.tokenizer_files():
            lines[-1] += f"  # copy {folder}/{TOKENIZER_FOLDER} to where the job starts"
        lines += [f"tokens: {{sequence_length: {size - 1}}}"] if size else []
        lines += [
            "data_stages:",
            f"- name: {json.dumps(self.export.name)}",
            "  start_training_step: " + ("STEP  # one after the checkpoint's" if earlier else "1"),
            "  data:",
            "    seed: 42",
            "    dataset:",
            *(f"      {setting}" for setting in dataset),
        ]
        if earlier:
            lines.append(
                f"# It follows {earlier[-1].name}. Keep the earlier stages above this one, each "
                "with `dataset: null`: only the last is read, and their tokenizers' paths differ."
            )
        if "s3" not in folder:
            lines.append(
                '# nanotron stops unless "s3" is in the folder\'s path. Name a link to it so.'
            )
        return [*lines, flat.supply_note(manifest), *flat.other_splits(manifest)]
