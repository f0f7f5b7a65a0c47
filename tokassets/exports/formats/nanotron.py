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
        is_far = "://" in folder and self.tokenizer_files()
        return [
            "# nanotron's config",
            f"tokenizer: {{tokenizer_name_or_path: {name}}}"
            + ("  # copy that folder to where the job starts" if is_far else ""),
            f"tokens: {{sequence_length: {size - 1}}}" if size else flat.TAILS_ARE_DROPPED,
            "data_stages:",
            "- name: train",
            "  start_training_step: 1",
            f"  data: {{dataset: {{dataset_folder: [{json.dumps(f'{folder}/train')}]}}}}",
            *flat.other_splits(manifest),
        ]
