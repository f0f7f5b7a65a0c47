"""A Hugging Face data set: Parquet files, a card, and `sae_lens.json` for fixed-length blocks.

SAELens hands its `tokenizer_name` to AutoTokenizer, to compare vocabularies, and raises if that
fails. A Hub id loads anywhere. A local tokenizer loads only by its full path, so the export
carries a copy, and the file that points at it has no checksum.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import orjson

from tokassets.base.markdown import as_markdown
from tokassets.exports import parquet
from tokassets.exports.card import CARD, card_of
from tokassets.exports.format import TOKENIZER_FOLDER, ExportFormat, ExportManifest, Part
from tokassets.exports.push import push
from tokassets.reading.stream import Columns
from tokassets.store.files import Store

SAE_LENS = "sae_lens.json"
_COLUMNS = {
    "input_ids": "Token ids.",
    "attention_mask": "All ones.",
    "labels": "The ids, unshifted, with -100 where a token is not trained.",
    "position_ids": "Each token's place in its document.",
    "seq_lengths": "The lengths of the documents in the block.",
    "ids": "Token ids.",
}


class HuggingFace(ExportFormat):
    name = "huggingface"
    schemes: ClassVar[Sequence[str] | None] = None
    keeps_mask = takes_layout = True
    media_types: ClassVar = {".parquet": parquet.MEDIA_TYPE}
    window_tokens = 1 << 21
    push = staticmethod(push)

    def file_names(self, part: Part) -> list[str]:
        return [f"data/{part.label}-{part.number:05}-of-{part.count:05}.parquet"]

    def write(self, windows: Iterable[Columns], paths: list[Path]) -> None:
        parquet.write_lists(windows, paths[0])

    def read(self, paths: list[Path]) -> Iterator[Columns]:
        return parquet.read_lists(paths[0])

    @property
    def _serves_sae_lens(self) -> bool:
        return self.export.packing is not None and self.export.packing.method != "whole"

    def tokenizer_files(self) -> Sequence[str]:
        is_carried = self._serves_sae_lens and self.export.tokenizer.hub is None
        return ("tokenizer.json", "tokenizer_config.json") if is_carried else ()

    def sidecars(self, manifest: ExportManifest) -> dict[str, bytes]:
        columns = ", ".join(f"`{name}`" for name in manifest.details.columns)
        summary = f"{as_markdown(self.export.summary)} Columns: {columns}."
        files = {CARD: card_of(manifest, summary, ["tokassets", "pretokenized"])}
        if self._serves_sae_lens and (hub := self.export.tokenizer.hub):
            files[SAE_LENS] = _sae_lens(manifest, hub)
        return files

    def located(self, root: Store, folder: str, manifest: ExportManifest) -> dict[str, bytes]:
        """Return the file that names the tokenizer.

        A URL would not load as a tokenizer; with no file, SAELens goes on.
        """
        if not (root.is_local and self.tokenizer_files()):
            return {}
        return {SAE_LENS: _sae_lens(manifest, root.location(f"{folder}/{TOKENIZER_FOLDER}"))}

    def located_names(self, manifest: ExportManifest) -> dict[str, bool]:
        return {SAE_LENS: False} if self.tokenizer_files() else {}

    def croissant_records(self, manifest: ExportManifest) -> list[tuple[Any, Any]]:
        columns = {
            name: _COLUMNS[re.sub("^(prompt|chosen|rejected)_", "", name)]
            for name in manifest.details.columns
        }
        return [
            parquet.croissant_lists(label, f"data/{label}-*.parquet", columns)
            for label in manifest.by_label
        ]

    def usage(self, manifest: ExportManifest, folder: str) -> list[str]:
        """Return the lines that load the export.

        `load_dataset` reads a card only in a local folder.
        """
        files = {label: f"{folder}/data/{label}-*.parquet" for label in manifest.by_label}
        arguments = f"'parquet', data_files={files!r}" if "://" in folder else repr(folder)
        return [f"splits = datasets.load_dataset({arguments})"]


def _sae_lens(manifest: ExportManifest, tokenizer_name: str) -> bytes:
    packing, sources = manifest.settings.packing, manifest.settings.sources
    assert packing is not None
    only = next(iter(sources.values())) if len(sources) == 1 else None
    content = {
        "sae_lens_version": f"tokassets {manifest.versions['tokassets']}",
        "tokenizer_name": tokenizer_name,
        "original_dataset": ", ".join(source.hub or name for name, source in sources.items()),
        "original_dataset_name": only and only.config,
        "original_split": only and only.split,
        "original_data_files": None,
        "original_column_name": only and only.reading.get("text"),
        "context_size": packing.seq_len,
        "shuffled": packing.shuffle,
        "seed": packing.seed,
        "begin_batch_token": packing.begin_block,
        "begin_sequence_token": manifest.settings.mixture.begin,
        "sequence_separator_token": packing.separator,
        "disable_concat_sequences": packing.method == "single",
        "use_chat_formatting": False,
    }
    return orjson.dumps(content, option=orjson.OPT_INDENT_2)
