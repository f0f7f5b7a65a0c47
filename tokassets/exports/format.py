"""What an export holds, and the seam for its formats: settings, parts and manifest."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from tokassets.base.errors import DataError, RecipeError
from tokassets.base.findings import Entry
from tokassets.base.settings import SettingError, Settings, Text
from tokassets.compute.pool import Pool
from tokassets.exports.resolved import ResolvedExport
from tokassets.exports.rules import Faults, wrong_pairs, wrong_rows, wrong_tokens
from tokassets.packings.settings import Packing
from tokassets.reading.pairs import LAYOUTS, Layout
from tokassets.reading.stream import (
    Columns,
    IndexManifest,
    RowsManifest,
    Stream,
    ids_in,
)
from tokassets.store.files import Store
from tokassets.store.manifest import Amount, ContentTest, FileRecord, fingerprint

FORMATS: dict[str, type["ExportFormat"]] = {}  # by name; defining a subclass enters it
TOKENIZER_FOLDER = "tokenizer"  # in an export that carries its tokenizer

# Takes the export's root, folder and manifest, and the pool. Otherwise it is like a `Check`.
FormatCheck = Callable[[Store, str, "ExportManifest", Pool], str | None]


@dataclass(frozen=True)
class Part:
    """The rows of one data file."""

    split: str
    epoch: int
    number: int
    count: int  # files of its split and epoch
    partition: int
    start: int
    stop: int
    tokens: int
    files: tuple[str, ...] = ()  # as its format names them

    @property
    def label(self) -> str:
        return f"{self.split}_epoch_{self.epoch + 1}" if self.epoch else self.split

    @property
    def stem(self) -> str:
        return f"{self.label}_{self.number:05}"

    @property
    def amount(self) -> Amount:
        return Amount(self.stop - self.start, self.tokens)


@dataclass(frozen=True)
class PartWindows:
    """A part's rows, a few at a time and only once."""

    part: Part
    windows: Iterator[Columns]

    def __iter__(self) -> Iterator[Columns]:
        return self.windows


class Export(Entry):
    """Files for a trainer."""

    always_hashed = "dtype drop_mask to"

    origin: Text = Field(alias="from", description="This mixture or packing is written.")
    format: str = Field(
        description="The files are written in this format.",
        json_schema_extra=lambda schema: schema.update(enum=[*FORMATS]),
    )
    dtype: Literal["auto", "uint16", "int32"] = Field(
        "auto",
        description="Formats of bare ids write this type. `auto` is uint16 if every id fits, "
        "but int32 for `mds`.",
    )
    drop_mask: bool = Field(
        False, description="Write chats in a format with no mask, so that every token is trained."
    )
    layout: Layout | None = Field(
        None,
        description="Preference pairs get the columns of this layout. They need one, since "
        "trainers differ.",
    )
    to: Text | None = Field(
        None,
        description="The files go to `<to>/<fingerprint>/`, in this folder or URL. By default "
        "they go into the store.",
    )
    push_to: Text | None = Field(
        None, description="`huggingface` files are pushed to this data set on the Hub."
    )
    private: bool = Field(
        True, description="With `false`, a repository that `push_to` makes is public."
    )

    @classmethod
    def variant_for(cls, value: Any) -> type[Settings]:
        format = FORMATS.get(str(value.get("format"))) if isinstance(value, dict) else None
        return format.settings_type if format else cls

    @model_validator(mode="wrap")
    @classmethod
    def _with_the_formats_own(cls, value: Any, validate: Callable[[Any], Any]) -> Any:
        variant = cls.variant_for(value)
        return validate(value) if variant is cls else variant.model_validate(value)

    @field_validator("format")
    @classmethod
    def _is_known(cls, name: str) -> str:
        if name not in FORMATS:
            raise ValueError(f"should be one of {', '.join(map(repr, FORMATS))}, not {name!r}")
        return name

    @model_validator(mode="after")
    def _suits_the_format(self) -> Self:
        suits: dict[str, Callable[[type[ExportFormat]], bool]] = {
            "drop_mask": lambda format: not (self.drop_mask and format.keeps_mask),
            "layout": lambda format: not self.layout or format.takes_layout,
            "dtype": lambda format: self.dtype in ("auto", *format.dtypes),
            "push_to": lambda format: not self.push_to or format.push is not None,
        }
        for setting, is_suited in suits.items():
            if not is_suited(FORMATS[self.format]):
                raise SettingError(f"`{setting}` needs {formats_that(is_suited)}", setting)
        return self


def formats_that(test: Callable[[type["ExportFormat"]], bool]) -> str:
    return " or ".join(f"`format: {name}`" for name, format in FORMATS.items() if test(format))


class ExportFormat(ABC):
    """Writes and reads the files of one export. Only the abstract methods have no default."""

    name: ClassVar[str]
    settings_type: ClassVar[type[Export]] = Export  # a subclass adds settings and their rules
    keeps_mask: ClassVar[bool] = False  # else it is given only `input_ids`
    holds_tokens: ClassVar[bool] = True  # else raw rows, which need no mask and no layout
    takes_layout: ClassVar[bool] = False  # it can write any columns, and so those of pairs
    reads_eos: ClassVar[bool] = False  # its trainer does, so `export.eos` is set
    dtypes: ClassVar[Sequence[str]] = ()  # for `dtype`; `auto` takes the first that fits
    trainer: ClassVar[str] = "Its trainer"
    schemes: ClassVar[Sequence[str] | None] = ()  # of the URLs that it opens; None for any
    media_types: ClassVar[dict[str, str]] = {}  # by suffix
    file_tokens: ClassVar[tuple[int, int]] = (1, 1 << 26)  # the fewest and the most
    window_tokens: ClassVar[int] = 1 << 20
    checks: ClassVar[Sequence[FormatCheck]] = ()
    # Takes the export's root, folder and manifest and its settings, and gives a commit.
    push: ClassVar["staticmethod[[Store, str, ExportManifest, Export], str] | None"] = None

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            FORMATS[cls.name] = cls

    def __init__(self, export: ResolvedExport) -> None:
        self.export = export

    @abstractmethod
    def file_names(self, part: Part) -> list[str]: ...

    @abstractmethod
    def write(self, windows: PartWindows, paths: list[Path]) -> list[FileRecord] | None:
        """Write one part to the local paths of its `file_names`, and perhaps give their records."""

    @abstractmethod
    def read(self, paths: list[Path]) -> Iterable[Columns]:
        """Read them back. Raise ValueError where they do not agree with themselves."""

    def columns(self, stream: Stream) -> list[str]:
        """Return the columns that `write` is given."""
        if layout := self.export.layout:
            return LAYOUTS[layout]
        return stream.column_names if self.keeps_mask else ["input_ids"]

    @classmethod
    def packing_notes(cls, packing: Packing | None) -> list[str]:
        """Return what its usage lines must say of this packing, whose `method` is set."""
        return []

    @classmethod
    def refusal(cls, packing: Packing | None, needs_mask: bool) -> str | None:
        """Return why it cannot hold these rows, and the remedy."""
        return None

    def mixture_notes(self) -> list[str]:
        """Return what they must say of the mixture as built, whose markers are ids."""
        return []

    def usage(self, manifest: "ExportManifest", folder: str) -> list[str]:
        """Return the lines that point its trainer at the export in `folder`."""
        return []

    @property
    def own_columns(self) -> Sequence[str]:
        """The columns that it writes, if they are not those that it is given."""
        return ()

    @property
    def keeps_rows(self) -> bool:
        """Whether `read` can tell where each row ends. If not, it gives runs of any length."""
        return True

    def tokenizer_files(self) -> Sequence[str]:
        """Return the files of the frozen tokenizer's `pretrained/` that the export carries."""
        return ()

    def sidecars(self, manifest: "ExportManifest") -> dict[str, bytes]:
        return {}

    def located(self, root: Store, folder: str, manifest: "ExportManifest") -> dict[str, bytes]:
        """Return the files that say where the export is.

        They have no checksum, and follow a move.
        """
        return {}

    def located_names(self, manifest: "ExportManifest") -> dict[str, bool]:
        """Return the names of the `located` files, and whether a copy must have each."""
        return {}

    def croissant_records(self, manifest: "ExportManifest") -> list[tuple[Any, Any]]:
        """Return the FileSet and the RecordSet of each split that mlcroissant can load."""
        return []

    def content_problem(self, part: Part, paths: list[Path]) -> tuple[str, str] | None:
        """Return the file of a part that is wrong, and how."""
        amount = Amount()
        try:
            for window in self.read(paths):
                for problem, is_wrong in self._faults(window).items():
                    if is_wrong.any():
                        row = (
                            f"row {amount.rows + is_wrong.argmax():,}" if self.keeps_rows else "it"
                        )
                        return part.files[0], f"{row} {problem}"
                ids = ids_in(window)
                amount += Amount(len(ids.bounds) - 1, len(ids.values))
        except ValueError as error:
            return part.files[-1], str(error)
        if not self.keeps_rows:
            amount = Amount(part.amount.rows, amount.tokens)
        if amount != part.amount:
            return part.files[0], f"it has {amount}, which is not what the manifest says"
        return None

    def _faults(self, window: Columns) -> Faults:
        export, max_id = self.export, self.export.tokenizer.max_id
        if export.layout:
            return wrong_pairs(window, export.layout, max_id)
        if not self.keeps_rows:
            return wrong_tokens(window["input_ids"], max_id)
        return wrong_rows(window, export.mixture, export.packing, max_id)


@dataclass(frozen=True)
class Receipt:
    """What was really written of a part. It is kept in the store until the export is collected."""

    records: dict[str, FileRecord]
    max_id: int
    part: Part | None = None  # format 1 spelled these two otherwise, so its receipts only own files
    written: Amount = Amount()  # noqa: RUF009


def receipts_of(store: Store, fingerprint: str) -> list[Receipt]:
    folder = f"receipts/{fingerprint}"
    receipts = (store.recall(f"{folder}/{name}", Receipt) for name in store.sizes(folder))
    return list(filter(None, receipts))


@dataclass(frozen=True)
class ExportDetails:
    columns: list[str]
    max_id: int
    parts: list[Part]


@dataclass(kw_only=True)
class ExportManifest(RowsManifest):
    KIND = "exports"
    IS_PRODUCT = True

    settings: ResolvedExport
    details: ExportDetails

    @property
    def origin(self) -> str:
        """The folder of the mixture or packing that it holds."""
        [folder] = self.needs
        return folder

    @property
    def format(self) -> ExportFormat:
        if self.settings.format not in FORMATS:
            raise DataError(f"{self.folder} is in a format new to this tokassets. Upgrade it.")
        return FORMATS[self.settings.format](self.settings)

    @property
    def by_label(self) -> dict[str, list[Part]]:
        """The parts of each split and epoch."""
        return {
            label: [*label_parts]
            for label, label_parts in groupby(self.details.parts, lambda p: p.label)
        }

    @property
    def holdouts(self) -> list[str]:
        return [*dict.fromkeys(part.label for part in self.details.parts if part.split != "train")]

    @property
    def first_holdout(self) -> str | None:
        return next(iter(self.holdouts), None)

    def stream(self, store: Store, split: str = "train", epoch: int = 0) -> Stream:
        if epoch >= self.settings.epochs:
            raise RecipeError(
                f"{self.settings.format}/{self.settings.name} has no epoch {epoch}; its epochs run "
                f"from 0 to {self.settings.epochs - 1}."
            )
        return IndexManifest.load(store, self.origin).stream(store, split, epoch)

    def data_digest(self, store: Store) -> str:
        files = [self.files[name].sha256 for part in self.details.parts for name in part.files]
        return fingerprint("exported data", files=files)

    def receipts(self) -> dict[Part, Receipt]:
        """Return the receipts that its parts had."""
        return {
            p: Receipt({n: self.files[n] for n in p.files}, self.details.max_id, p, p.amount)
            for p in self.details.parts
        }

    def unlisted_files(self) -> dict[str, bool]:
        return self.format.located_names(self)

    def content_tests(self) -> list[tuple[list[str], ContentTest]]:
        test = self.format.content_problem
        return [([*part.files], partial(test, part)) for part in self.details.parts]

    @classmethod
    def unfinished_files(cls, store: Store, folder: str, names: list[str]) -> list[str]:
        receipts = receipts_of(store, folder.rpartition("/")[2])
        return [name for receipt in receipts for name in receipt.records]
