"""What Megatron's samples hold, read from its own index cache.

A GPTDataset's sample `i` runs from `sample_index[shuffle_index[i]]` to the next entry and one
token more; an entry is a place in `document_index` and an offset. A BlendedDataset first sends
`i` to one of its data sets.
"""

import json
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokassets.base.arrays import Integers, Records, starts_of
from tokassets.base.errors import DataError, RecipeError
from tokassets.base.printable import Lines, some, spelled
from tokassets.continuation.builds import find_build
from tokassets.exports.format import FORMATS, ExportManifest, Part
from tokassets.exports.formats.megatron import Megatron
from tokassets.reading.spans import SPAN, joined, ranges
from tokassets.reading.stream import Stream
from tokassets.recipe.stage import Project
from tokassets.store.files import Store
from tokassets.store.manifest import Manifest

_AT_ONCE = 1 << 18  # samples, or slices of documents
_WHOLE = 2**32
_DESCRIPTION = "description.txt"
_A_PART = (
    "{} has the indexes of single files of a blend, and not the blend's own, which says in what "
    "order they were read. Megatron saves that only with --data-cache-path. Launch the same job "
    "with that option, stop it once it has built its data sets, and give that folder."
)


@dataclass(frozen=True)
class StepSample:
    number: int  # in the whole run
    prefix: str
    stream: Stream | None  # None if the blend took it from data that this store did not make
    spans: Records


@dataclass(frozen=True)
class _Cached:
    file: Path
    description: dict[str, Any]
    _arrays: dict[str, NDArray[Any]] = field(default_factory=dict)

    def mapped(self, name: str) -> NDArray[Any]:
        """Map one of its arrays anew, so that what was read leaves memory with the mapping."""
        path = self.file.with_name(self.file.name.replace(_DESCRIPTION, f"{name}.npy"))
        try:
            return np.asarray(np.load(path, mmap_mode="r"))
        except (OSError, ValueError, EOFError) as error:
            raise DataError(f"Cannot read {path} of Megatron's cache: {error}.") from error

    def array(self, name: str) -> NDArray[Any]:
        if name not in self._arrays:
            self._arrays[name] = self.mapped(name)
        return self._arrays[name]

    @property
    def is_blend(self) -> bool:
        return "datasets" in self.description

    @property
    def members(self) -> list[dict[str, Any]]:
        return list(self.description.get("datasets", [self.description]))


@dataclass(frozen=True)
class MemberRead:
    """The first samples of one data set."""

    prefix: str
    samples: int
    part: Part | None  # None if this store did not make it
    origin: str | None  # the folder of the index that its export is of
    cached: _Cached
    numbers: Integers | None  # in the run, of each of its samples; None if it is the whole run

    @property
    def tokens(self) -> int:
        """A sample's last token is only a label, and is the first input of another."""
        return self.samples * int(self.cached.description["sequence_length"])

    def slices(self) -> Iterator[Integers]:
        """Yield what was read, a part at a time, in four columns.

        Those are a row, a start and a stop in it, and the number of the run's sample.
        """
        cached = self.cached
        shuffled, documents = (len(cached.mapped(f"{n}_index")) for n in ("shuffle", "document"))
        if self.samples > shuffled:
            raise DataError(f"{cached.file} has fewer samples than its blend takes of it.")
        step = max(1, _AT_ONCE * shuffled // (shuffled + documents))
        for start in range(0, self.samples, step):
            places = cached.mapped("shuffle_index")[start : min(self.samples, start + step)]
            within = start + np.argsort(places)
            places = places[within - start]
            begins, ends = (
                cached.mapped("sample_index")[places + n].astype(np.int64) for n in (0, 1)
            )
            counts = ends[:, 0] - begins[:, 0] + 1
            slices, edges = np.zeros((counts.sum(), 4), dtype=np.int64), starts_of(counts)
            slices[:, 0] = cached.mapped("document_index")[ranges(begins[:, 0], counts)]
            slices[:, 2] = _WHOLE
            slices[edges[:-1], 1], slices[edges[1:] - 1, 2] = begins[:, 1], ends[:, 1]
            slices[:, 3] = np.repeat(
                within if self.numbers is None else self.numbers[within], counts
            )
            yield slices


class MegatronCache:
    """The index cache of a Megatron run.

    `cache` is the cache's folder, or the description file of one data set in it.

    A bare `key` stands for any build of that export, and `KEY@...` for one.
    """

    def __init__(self, project: Project, key: str, cache: Path, split: str) -> None:
        self._build = find_build(project, key, is_whole=False) if "@" in key else None
        self._stage = None if self._build else project.stage(key)
        self._store, self._key = project.store, self._build.key if self._build else key.strip("/")
        format = FORMATS.get(self._key.partition("/")[0])
        if not (format and issubclass(format, Megatron)):
            raise RecipeError(f"--step needs a megatron export, and {self._key} is not one.")
        self._exports: dict[str, ExportManifest | None] = {}
        self._streams: dict[tuple[str, str, int], Stream] = {}
        self._cached = list(_descriptions(cache.parent if cache.is_file() else cache))
        blends = [cached for cached in self._cached if "datasets" in cached.description]
        blended = [member for blend in blends for member in blend.members]
        wanted = "valid" if split.startswith("validation") else split
        runs = [
            cached
            for cached in self._cached
            if cached.description.get("index_split", cached.description.get("split")) == wanted
            and cached.description not in blended
            and any(self._is_ours(member["dataset_path"]) for member in cached.members)
        ]
        runs = [cached for cached in self._cached if cached.file == cache] or runs
        if not runs:
            paths = (str(m["dataset_path"]) for cached in self._cached for m in cached.members)
            others = some(sorted({p.rpartition("/")[0] for p in paths}), 3)
            raise DataError(
                f"{cache} holds no Megatron index of the {wanted} split of {key}"
                + (f", only of {others}" if others else "")
                + ". Give the folder that was Megatron's --data-cache-path, and the build that the "
                "run read."
            )
        if parts := [run for run in runs if self._is_part_of_a_blend(run, blended, wanted)]:
            runs = [run for run in runs if run not in parts]
        if not runs:
            raise DataError(_A_PART.format(cache))
        if len(runs) > 1:
            lines = [f"{cache} holds several runs. As the cache, give one of these:"]
            lines += [f"  {cached.file}" for cached in runs]
            raise DataError(Lines("\n".join(map(spelled, lines))))
        self._top = runs[0]

    def _is_part_of_a_blend(self, cached: _Cached, blended: list[Any], split: str) -> bool:
        """Say whether an index is of one data set of a run that read several."""
        if cached.is_blend:
            return False
        export = self._export_at(cached.description["dataset_path"])
        parts = export.by_label.get("train", []) if export and split == "train" else []
        return len(parts) > 1 or cached.description in blended

    def _export_at(self, prefix: str) -> ExportManifest | None:
        """Return the export that `prefix` is in, as the store knows it or as its own folder
        says.
        """
        folder = prefix.rpartition("/")[0]
        if folder not in self._exports:
            last = folder.rpartition("/")[2]
            name = f"{ExportManifest.KIND}/{self._key.partition('/')[0]}/{last}"
            if self._build and self._build.manifest.fingerprint == last:
                export = self._build.manifest
            else:
                place = self._stage.root_and_folder(name) if self._stage else (self._store, name)
                export = ExportManifest.read(*place) or ExportManifest.read(self._store, name)
            if export is None and "://" not in folder:
                with suppress(DataError):  # another tool's manifest.json
                    export = ExportManifest.read(Store(str(Path(folder).absolute())), "")
            is_export = export is not None and isinstance(export.format, Megatron)
            self._exports[folder] = export if is_export else None
        return self._exports[folder]

    def _is_ours(self, prefix: str | None) -> bool:
        export = self._export_at(prefix) if prefix else None
        if export and self._build:
            return bool(export.fingerprint == self._build.manifest.fingerprint)
        return export is not None and export.settings.name == self._key.partition("/")[2]

    @property
    def description(self) -> dict[str, Any]:
        """All that decided its samples."""
        return self._top.description

    def require_samples(self, wanted: int, step: int | None, batch: int) -> None:
        """Refuse unless the run has `wanted` samples.

        `step` is the one that was asked for, if any was.
        """
        count = len(self._top.array("dataset_index" if self._top.is_blend else "shuffle_index"))
        if wanted > count and step is None:
            raise DataError(f"The cache has {count:,} samples, and not {wanted:,}.")
        if wanted > count:
            raise DataError(
                f"The cache has {count:,} samples, which make {count // batch:,} steps of "
                f"{batch:,}, counted from 0. There is no step {step:,}."
            )

    def _member(self, place: int) -> _Cached:
        member = self._top.members[place]
        if (cached := next((c for c in self._cached if c.description == member), None)) is None:
            raise DataError(f"The cache lacks the index of {member['dataset_path']}.")
        return cached

    def samples(self, first: int, count: int) -> list[StepSample]:
        samples = []
        for number in range(first, first + count):
            cached, within = self._top, number
            if self._top.is_blend:
                cached = self._member(self._top.array("dataset_index")[number])
                within = int(self._top.array("dataset_sample_index")[number])
            samples.append(self._sample(number, cached, within))
        return samples

    def read_before(self, count: int) -> list["MemberRead"]:
        """Return how the first `count` samples fall to the data sets of the blend."""
        top = self._top
        counts, ends = np.zeros((2, len(top.members)), dtype=np.int64)
        for start in range(0, count, _AT_ONCE) if top.is_blend else ():
            stop = min(count, start + _AT_ONCE)
            members = top.mapped("dataset_index")[start:stop]
            counts += np.bincount(members, minlength=len(counts))
            np.maximum.at(ends, members, top.mapped("dataset_sample_index")[start:stop] + 1)
        if not np.array_equal(counts, ends):
            raise DataError(f"The blend in {top.file} does not read its data sets in order.")
        reads, firsts = [], starts_of(counts)
        numbers = self._by_member(count, firsts) if top.is_blend and count else None
        for place, samples in enumerate(counts.tolist() if top.is_blend else [count]):
            prefix = top.members[place]["dataset_path"]
            if not samples:
                continue
            if (located := self._locate(prefix)) and (export := self._export_at(prefix)):
                own = None if numbers is None else numbers[firsts[place] : firsts[place + 1]]
                cached = self._member(place)
                reads.append(MemberRead(prefix, samples, located[1], export.origin, cached, own))
            else:
                reads.append(MemberRead(prefix, samples, None, None, top, None))
        return reads

    def _by_member(self, count: int, firsts: Integers) -> Integers:
        """Return the numbers of a blend's first samples, by data set, in a temporary file."""
        with tempfile.TemporaryFile() as file:
            numbers: Integers = np.memmap(file, np.int64, "w+", shape=count)
        for start in range(0, count, _AT_ONCE):
            chunk = slice(start, min(count, start + _AT_ONCE))
            members, within = (
                self._top.mapped(f"dataset_{n}")[chunk] for n in ("index", "sample_index")
            )
            numbers[firsts[members] + within] = np.arange(chunk.start, chunk.stop)
        return numbers

    def _sample(self, number: int, cached: _Cached, within: int) -> StepSample:
        prefix = cached.description["dataset_path"]
        if (located := self._locate(prefix)) is None:
            return StepSample(number, prefix, None, np.empty(0, dtype=SPAN))
        stream, part = located
        place = int(cached.array("shuffle_index")[within])
        (first, start), (last, stop) = cached.array("sample_index")[place : place + 2].tolist()
        pieces = []
        sequences = cached.array("document_index")[first : last + 1].tolist()
        for at, sequence in enumerate(sequences, first):
            rows = stream.rows(part.start + sequence, part.start + sequence + 1)
            end = stop + 1 if at == last else 2**62
            pieces.append(rows.clipped(start if at == first else 0, end))
        return StepSample(number, prefix, stream, joined(pieces, SPAN))

    def _locate(self, prefix: str) -> tuple[Stream, Part] | None:
        export, store = self._export_at(prefix), self._store
        if export is None:
            return None
        parts = {part.stem: part for part in export.details.parts}
        if (part := parts.get(prefix.rpartition("/")[2])) is None:
            return None
        which = (export.origin, part.split, part.epoch)
        if which not in self._streams:
            if Manifest.read(store, export.origin) is None:  # another store's export
                return None
            self._streams[which] = export.stream(store, part.split, part.epoch)
        return self._streams[which], part


def _descriptions(folder: Path) -> Iterator[_Cached]:
    for file in sorted(folder.rglob(f"*-{_DESCRIPTION}")):
        try:
            yield _Cached(file, json.loads(file.read_text("utf-8")))
        except ValueError as error:
            raise DataError(f"{file} is not a description that Megatron wrote.") from error
