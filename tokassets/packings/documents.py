"""A mixture's files of documents, as the tasks that pack them get them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tokassets.base.arrays import Records
from tokassets.mixtures.manifest import DocumentsFile, MixtureManifest
from tokassets.reading.spans import DOCUMENT
from tokassets.store.files import Store
from tokassets.store.manifest import FileRecord, read_listed


@dataclass(frozen=True)
class DocumentsToPack:
    store: Store
    folder: str
    listed: DocumentsFile
    record: FileRecord
    most_tokens: int  # at a time, so that long documents never give too many spans

    def read(self) -> Records:
        content = read_listed(self.store, self.folder, self.listed.name, self.record)
        return np.frombuffer(content, DOCUMENT)

    def __iter__(self) -> Iterator[Records]:
        return iter(lighter(self.read(), self.most_tokens))


def lighter(documents: Records, tokens: int) -> list[Records]:
    """Return the documents in runs of about so many tokens."""
    runs = np.cumsum(documents["length"], dtype=np.int64) // tokens
    return np.split(documents, np.flatnonzero(np.diff(runs)) + 1)


def documents_to_pack(
    store: Store, mixture: MixtureManifest, split: str, most_tokens: int
) -> list[DocumentsToPack]:
    return [
        DocumentsToPack(store, mixture.folder, file, mixture.files[file.name], most_tokens)
        for file in mixture.details.splits[split].files
        if file.documents
    ]
