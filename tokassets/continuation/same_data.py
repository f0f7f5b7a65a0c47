"""Whether two builds give a trainer the same data, though releases cut an index's files apart."""

from tokassets.continuation.builds import indexes_of
from tokassets.reading.spans import Rows
from tokassets.reading.stream import IndexManifest
from tokassets.store.files import Store
from tokassets.store.manifest import Manifest


def have_same_data(store: Store, one: Manifest, other: Manifest) -> bool:
    if one.data_digest(store) == other.data_digest(store):
        return True
    if one.format_version == other.format_version or one.kind != other.kind:
        return False
    if not (isinstance(one, IndexManifest) and isinstance(other, IndexManifest)):
        return False
    memo = f"seen/same/{one.fingerprint}-{other.fingerprint}.json"
    if (is_same := store.recall(memo, bool)) is None:
        store.remember(memo, is_same := _have_same_rows(store, one, other))
    return is_same


def _have_same_rows(store: Store, one: IndexManifest, other: IndexManifest) -> bool:
    if one.split_sizes() != other.split_sizes() or _meaning(store, one) != _meaning(store, other):
        return False
    for split in one.split_sizes():
        ones, others = one.stream(store, split), other.stream(store, split)
        pairs = zip(ones.in_chunks(0, len(ones)), others.in_chunks(0, len(others)), strict=True)
        if any(_content(a) != _content(b) for a, b in pairs):
            return False
    return True


def _content(rows: Rows) -> tuple[bytes, bytes]:
    return rows.spans.tobytes(), rows.bounds.tobytes()


def _meaning(store: Store, index: IndexManifest) -> tuple[object, ...]:
    """Return what turns its spans into tokens, and orders its later epochs."""
    table = index.stream(store).table
    pieces = [(entry.source, entry.pieces) for entry in table.used.values()]
    packings = [packing.settings.plain() for packing in indexes_of(store, index.folder)[:-1]]
    return pieces, table.framing, packings
