"""Which files of a Hub repository `datasets` reads for a split, and whether we read them alike."""

import codecs
import csv
import tempfile
from contextlib import suppress
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from tokassets.base.errors import DataError, RecipeError, reason_of
from tokassets.base.findings import Findings
from tokassets.base.printable import some
from tokassets.sources import storage
from tokassets.sources.formats.base import format_of
from tokassets.sources.formats.tables import Csv
from tokassets.sources.listing.folders import data_files
from tokassets.sources.settings import Source

CARD_OVERRIDE = ".huggingface.yaml"
_MOST_CARD_BYTES = 16 << 20
_SEPARATORS = {",", ";", "\t", "|"}  # that a table's header tells apart
# These choose files, speed, types or columns, or pass over what we refuse. No text depends on them.
_HARMLESS = (
    "name data_files data_dir description version features columns usecols index_col chunksize "
    "batch_size block_size use_threads engine memory_map verbose fragment_scan_options "
    "float_precision newlines_in_values on_mixed_types na_filter keep_default_na on_bad_lines "
    "on_bad_files error_bad_lines warn_bad_lines encoding_errors"
)
_REMEDIES = {
    "field": "`rows: {}`",
    "column_names": "`columns: {}`",
    "names": "`columns: {}`",
    "quoting": "`quoting: false`",
    "encoding": "`encoding: {}`",
    "filters": "`keep:`",
    "sample_by": "`format: files` for a document a file, or `format: lines`",
}


class HubCard:
    """What a repository says of its data. `root` is the location of its commit."""

    def __init__(
        self, name: str, source: Source, root: str, paths: list[str], stated: dict[str, Any]
    ) -> None:
        self._source, self._root, self._paths = source, root, paths
        self._subject = f"Source {name!r}: {source.hub}"
        stated = stated | (self._override() if CARD_OVERRIDE in paths else {})
        self.config, self._settings = self._choose_config(stated)

    def _override(self) -> dict[str, Any]:
        location = f"{self._root}/{CARD_OVERRIDE}"
        with storage.explaining(location), storage.open_stored(location, seek=False) as file:
            content = file.read(_MOST_CARD_BYTES + 1)
        yaml = YAML(typ="safe", pure=True)
        yaml.version = (1, 1)  # as `datasets` reads it
        try:
            if len(content) > _MOST_CARD_BYTES:
                raise ValueError(f"it is over {_MOST_CARD_BYTES >> 20} MiB")
            return dict(yaml.load(content) or {})
        except (YAMLError, ValueError, TypeError, RecursionError) as error:
            raise DataError(
                f"{self._subject} has a {CARD_OVERRIDE} that cannot be read ({reason_of(error)}). "
                "Name the files with `files:`."
            ) from None

    def _choose_config(self, stated: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        """Return the config's name and what the card says of it."""
        listed = stated.get("configs") or [{"config_name": "default"}]
        configs = {str(item.get("config_name")): item for item in listed if isinstance(item, dict)}
        defaults = [
            key
            for key, item in configs.items()
            if item.get("default") or key == "default" or len(configs) == 1
        ]
        chosen = self._source.config or next(iter(defaults), None)
        if not configs.get(chosen or "", {}).get("data_files"):
            self._refuse_script()
        if chosen is None or chosen not in configs:
            problem = f"no config {chosen!r}" if chosen else "several configs"
            raise RecipeError(
                f"{self._subject} has {problem}. Set `config:` to one of {some(list(configs))}."
            )
        return chosen, configs[chosen]

    def _refuse_script(self) -> None:
        """Refuse a data set that has a loading script.

        The files beside one are often only lists of what it downloads.
        """
        repo = self._root.rpartition("@")[0]
        names = {f"{id.rpartition('/')[2]}.py" for id in (repo, str(self._source.hub))}
        if scripts := names.intersection(self._paths):
            raise DataError(
                f"{self._subject} is made by a loading script, {min(scripts)}, which tokassets "
                "does not run. If the repository holds the rows themselves, name their files with "
                "`files:`; else download them, and give `path:`."
            )

    def files(self, split: str, findings: Findings) -> list[str]:
        """Return the split's data files. Refuse those that `datasets` would make other rows of."""
        listed = self._in_one_format(self._split_files(split), split, findings)
        paths = data_files(self._source, listed, "", findings)
        if paths:
            self._refuse_loader_settings(paths[0])
        return paths

    @property
    def splits(self) -> list[str]:
        return [*self._matches]

    def _split_files(self, split: str) -> list[str]:
        if self._matches and split not in self._matches:
            raise RecipeError(
                f"{self._subject} has no split {split!r}. "
                f"Set `split:` to one of {some(self.splits)}."
            )
        matches = self._matches.get(split, {})
        for pattern in (pattern for pattern, files in matches.items() if files is None):
            raise DataError(
                f"{self._subject} has a card that names {pattern}, which is not in the repository. "
                "Name the files with `files:`."
            )
        return sorted({file for files in matches.values() for file in files or ()})

    @cached_property
    def _matches(self) -> dict[str, dict[str, list[str] | None]]:
        """By split, the files of each of its patterns; None where one names a missing file.

        The rules of `datasets` run on empty files of the same names, which costs no request.
        """
        from datasets import data_files as rules

        config = self._settings
        with tempfile.TemporaryDirectory(prefix="tokassets-") as temporary:
            root = Path(temporary).resolve()
            for path in self._paths:
                if not path.startswith("/") and ".." not in path.split("/"):
                    (root / path).parent.mkdir(parents=True, exist_ok=True)
                    (root / path).touch()
            base = str(root / (config.get("data_dir") or ""))

            def files_of(pattern: str) -> list[str] | None:
                # A card is a stranger's text: it may name only files of its own repository.
                inside = Path(base, pattern).resolve().is_relative_to(root) and ":" not in pattern
                matched: list[str] = []
                with suppress(FileNotFoundError):
                    matched = rules.resolve_pattern(pattern, base) if inside else []
                if not matched and not (inside and set(pattern) & set("*?[")):
                    return None
                return [Path(file).resolve().relative_to(root).as_posix() for file in matched]

            try:
                if config.get("data_files"):
                    splits = rules.sanitize_patterns(config["data_files"])
                else:
                    splits = rules.get_data_patterns(base)
            except (FileNotFoundError, ValueError):
                return {}
            return {
                str(name): {pattern: files_of(pattern) for pattern in patterns}
                for name, patterns in splits.items()
            }

    def _in_one_format(self, paths: list[str], split: str, findings: Findings) -> list[str]:
        """Keep the files of one format.

        `datasets` reads only the commonest format, and the others are often copies.
        """
        from datasets.load import infer_module_for_data_files_list

        source = self._source
        formats = {
            path: _family(format.name)
            for path in paths
            if (format := format_of(path)) and data_files(source, [path], "", Findings())
        }
        if len(set(formats.values())) < 2:
            return paths
        loader, settings = infer_module_for_data_files_list(list(formats))
        chosen = "tsv" if settings else "lines" if loader == "text" else loader
        if source.format and _family(source.format) != chosen:
            return paths  # the recipe says how to read them all
        others = [path for path, format in formats.items() if format != chosen]
        # Nothing tells copies from parts of the split, or notes from a corpus of plain text.
        is_named = self._settings.get("data_files") and {*formats.values()} != {chosen, "lines"}
        if chosen is None or is_named or (chosen == "lines" and not source.format):
            raise DataError(
                f"{self._subject} has files of several formats in split {split!r}: "
                f"{some(sorted({format: path for path, format in formats.items()}.values()))}. "
                "Name those that hold each row once with `files:`."
            )
        findings.notes.append(
            f"Passed over, as `datasets` reads only the {chosen} files: {some(others)}. "
            "`files:` names the files to read."
        )
        return sorted(set(paths) - set(others))

    def _refuse_loader_settings(self, path: str) -> None:
        format = self._source.stated_format or format_of(path)
        if not (loader := format and format.hub_loader):
            return
        module = import_module(f"datasets.packaged_modules.{loader}.{loader}")
        defaults = getattr(module, f"{loader.title()}Config")
        changing = {
            key: value
            for key, value in self._settings.items()
            if key not in _HARMLESS.split()
            if value != getattr(defaults, str(key), value)  # `datasets` ignores what it lacks
            if not self._is_followed(key, value, path)
        }
        if changing:
            stated = ", ".join(f"`{key}: {value!r}`" for key, value in changing.items())
            remedies = [
                _REMEDIES[key].format(changing[key]) for key in changing if key in _REMEDIES
            ]
            if "\t" in (changing.get("sep"), changing.get("delimiter")):
                remedies.append("`format: tsv`")
            remedy = f" and set {', '.join(remedies)}" if remedies else " to read them without that"
            raise DataError(
                f"{self._subject} has a card that reads its files with {stated}, which tokassets "
                f"does not apply. Name the files, such as {path}, with `files:`{remedy}."
            )

    def _is_followed(self, key: str, value: Any, path: str) -> bool:
        """Say whether the source reads its files so anyway."""
        source = self._source
        if key in ("sep", "delimiter"):
            header = (storage.read_head(f"{self._root}/{path}") or b"").partition(b"\n")[0]
            separators = {sign for sign in _SEPARATORS if sign.encode() in header}
            format = source.stated_format or format_of(path)
            usual = format.delimiters[0] if isinstance(format, Csv) else ","
            return bool(value == usual or [*separators] == [value])
        if key == "encoding":
            with suppress(LookupError, TypeError):
                name = codecs.lookup(value).name.removesuffix("-sig")
                return name in ("ascii", "utf-16", codecs.lookup(source.encoding or "utf-8").name)
        return (key, value) in [
            ("sample_by", "document" if source.format == "files" else "line"),
            ("field", source.rows),
            ("column_names", source.columns),
            ("names", source.columns),
            ("header", None if source.columns else 0),
            ("quoting", csv.QUOTE_ALL if source.quoting else csv.QUOTE_NONE),
        ]


def _family(format: str) -> str:
    return "json" if format == "jsonl" else format
