"""The setting `decontaminate`, and the manifests of a benchmark's items and of its overlaps."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Self

import orjson
from pydantic import BeforeValidator, Field, model_validator

from tokassets.base.settings import SettingError, Settings, Texts
from tokassets.shards.annotations import AnnotatedDetails, AnnotationsManifest
from tokassets.store.files import Store
from tokassets.store.manifest import FileRecord, Manifest, Record, map_listed

TOO_SHORT = "too_short.jsonl"
DROPPED = "dropped.jsonl"


class Decontamination(Settings):
    """Benchmarks to keep out of a mixture. A name or a list stands for `against`."""

    against: Texts = Field(
        description="These sources hold the benchmarks, with an item in each row."
    )
    threshold: float = Field(
        0.5,
        gt=0,
        le=1,
        description="Leave out a document that holds this share of an item, or of its question.",
    )

    @model_validator(mode="after")
    def _has_each_once(self) -> Self:
        if twice := [name for name in self.against if self.against.count(name) > 1]:
            raise SettingError(f"{twice[0]!r} is listed twice; remove one", "against")
        return self


def _from_names(value: Any) -> Any:
    return {"against": value} if isinstance(value, str | list) else value


Benchmarks = Annotated[
    Decontamination, BeforeValidator(_from_names, json_schema_input_type=Texts | Decontamination)
]


def lines_in(store: Store, manifest: Manifest, name: str) -> Iterator[Any]:
    """Yield the values of one of an object's JSONL files."""
    content, start = map_listed(store, manifest, name), 0
    while (stop := content.find(b"\n", start)) >= 0:
        yield orjson.loads(content[start:stop])
        start = stop + 1


@dataclass(frozen=True)
class ItemsDetails:
    paths: list[str]  # of the benchmark's files
    content: str  # names those files' bytes


@dataclass(kw_only=True)
class ItemsManifest(Manifest):
    """The manifest of a benchmark's index. The rows written are the items that can be found."""

    KIND = "items"

    details: ItemsDetails

    @property
    def too_short(self) -> int:
        return self.ledger.dropped["too_short"].rows if "too_short" in self.ledger.dropped else 0

    @classmethod
    def unfinished_files(cls, store: Store, folder: str, names: list[str]) -> list[str]:
        return [name for name in names if name.startswith("index.") or name == TOO_SHORT]


@dataclass
class Overlap:
    """A document that is left out, and the item of one benchmark that it holds most of."""

    source: str
    file: str
    row: int
    benchmark: str
    item: int  # its row in `item_file`
    item_file: str
    score: float
    text: str
    before: str
    after: str


@dataclass
class Sighting:
    """What was found of one benchmark in one source."""

    benchmark: str
    source: str
    items: int = 0
    documents: int = 0
    spared: int = 0  # documents that share only what is common in the corpus


class CheckedBenchmark(Record):
    content: str
    items: int  # that were looked for
    too_short: int
    items_seen: int
    documents_dropped: int


class Checked(Record):
    """What a mixture and its exports record."""

    overlaps: str  # the object's folder
    threshold: float
    against: dict[str, CheckedBenchmark]

    def statements(self) -> list[str]:
        return [
            f"Decontaminated against {name} (content {one.content}) at a threshold of "
            f"{self.threshold:g}: {one.items_seen:,} of {one.items:,} items were seen, and "
            f"{one.documents_dropped:,} documents left out. {one.too_short:,} more items were too "
            "short to judge. Paraphrases and translations were not looked for."
            for name, one in self.against.items()
        ]


@dataclass(frozen=True, kw_only=True)
class OverlapsDetails(AnnotatedDetails):
    threshold: float
    benchmarks: dict[str, CheckedBenchmark]
    sightings: list[Sighting]
    examples: list[Overlap]


@dataclass(kw_only=True)
class OverlapsManifest(AnnotationsManifest):
    KIND = "overlaps"

    details: OverlapsDetails

    @property
    def checked(self) -> Checked:
        details = self.details
        return Checked(
            overlaps=self.folder, threshold=details.threshold, against=details.benchmarks
        )

    @property
    def benchmark_folders(self) -> dict[str, str]:
        return dict(zip(self.details.benchmarks, self.needs, strict=True))

    def dropped(self, store: Store) -> Iterator[Overlap]:
        """Yield the documents that were left out, by source, file and row."""
        return (Overlap(**line) for line in lines_in(store, self, DROPPED))

    @classmethod
    def unfinished_files(cls, store: Store, folder: str, names: list[str]) -> list[str]:
        return [name for name in names if name.startswith("dropped.")]

    @classmethod
    def upgraded(cls, content: dict[str, Any]) -> dict[str, Any]:
        if content["format_version"] == 1:
            content["details"]["old_containers"] = content["details"].pop("hits")
        return content


@dataclass(frozen=True)
class ListedFiles:
    """An object's files, small enough to send with every task."""

    store: Store
    kind: str
    fingerprint: str
    files: tuple[tuple[str, FileRecord], ...]

    @classmethod
    def of(cls, store: Store, manifest: Manifest) -> Self:
        return cls(store, manifest.kind, manifest.fingerprint, tuple(manifest.files.items()))

    def mapped(self, name: str) -> Any:
        empty = Manifest(kind=self.kind, format_version=1, fingerprint=self.fingerprint)
        empty.files.update(self.files)
        return map_listed(self.store, empty, name)
