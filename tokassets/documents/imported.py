"""Documents that are ids already: checked, bared of their markers, and known by their text."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokassets.base.errors import DataError
from tokassets.documents.id_rows import IdRows, MaskedIds, ids_of, without
from tokassets.sources.notes import BEGUN, ENDED, INEXACT_COPIES, PAIRS_JUDGED, PAIRS_STRANGE
from tokassets.tokenizers.decoding import text_decoder
from tokassets.tokenizers.encoder import Encoded, TextEncoder, text_encoder
from tokassets.tokenizers.engines.admission import REFERENCE
from tokassets.tokenizers.frozen import Frozen, vocabulary

_SAMPLE = (1024, 128)  # ids in all, and of each document
_FOREIGN_SHARE = 0.1  # of neighbouring ids, that the tokenizer would not put side by side
_LEAST_PAIRS = 200
_CONTROL_RUN, _PADDING_RUN = 3, 8  # equal ids at a row's end that look like padding


@dataclass(frozen=True)
class IdScheme:
    """What the ids of a source mean."""

    source: str
    tokenizer: str  # its name in the recipe
    frozen: Frozen
    begin: int | None  # the markers that its documents may have
    end: int | None
    are_whole: bool = False  # its documents stay as they are, so the last may be a part of one

    def shown(self, id_: int) -> str:
        return f"{id_} ({self.frozen.decode([id_])!r})"

    def foreign(self, ids: NDArray[Any]) -> str | None:
        """Return why the tokenizer cannot have made these, with the remedy."""
        gaps, most = text_decoder(self.frozen).gaps, self.frozen.max_id
        is_negative = ids.dtype.kind == "i" and ids.min(initial=0) < 0
        if not (is_negative or ids.max(initial=0) > most or (gaps and np.isin(ids, gaps).any())):
            return None
        wrong = next(id_ for id_ in ids.tolist() if not 0 <= id_ <= most or id_ in gaps)
        return (
            f"it has the id {wrong}, which tokenizer {self.tokenizer!r} lacks (its ids run from 0 "
            f"to {most}). Set `tokenizer:` on source {self.source!r} to the one that made the "
            "file, and check the file's dtype"
        )

    def doubt(self, documents: Sequence[Any], notes: Counter[str], may_refuse: bool) -> str | None:
        """Return why a sample shows that another tokenizer made them. A weaker sign is counted.

        A tokenizer encodes the text of its own ids to those ids again, and not another's.
        """
        total, length = _SAMPLE
        decoder = text_decoder(self.frozen)
        typical = min(length, sum(len(ids_of(item)) for item in documents[:8]) // 8 + 1)
        whole = [ids_of(item) for item in documents[:: -(-len(documents) * typical // total)]]
        sample = [ids[:length] for ids in whole if not self.foreign(ids[:length])]
        pairs = strange = 0
        for ids in sample:
            again = set(pairwise(decoder.encoded(decoder.text(ids))))
            strange += sum(pair not in again for pair in pairwise(ids.tolist()))
            pairs += len(ids) - 1
        if not sample:
            return None
        is_marked = 2 * sum(ids[0] == self.begin or ids[-1] == self.end for ids in whole) > len(
            whole
        )
        counts = np.sort(np.unique(np.concatenate(sample), return_counts=True)[1])
        is_language = len(counts) > 50 and counts[-len(counts) // 10 :].sum() > 0.3 * pairs
        if is_language or not is_marked:  # else they were drawn at random, for this tokenizer
            notes.update({PAIRS_JUDGED: pairs, PAIRS_STRANGE: strange})
        is_foreign = pairs >= _LEAST_PAIRS and strange >= _FOREIGN_SHARE * pairs
        if not (may_refuse and is_foreign and is_language) or is_marked:
            return None
        return (
            f"its ids are not those of tokenizer {self.tokenizer!r}, which would not put "
            f"{strange / pairs:.0%} of them side by side, and its documents lack that tokenizer's "
            f"markers. Set `tokenizer:` on source {self.source!r} to the one that made the file; "
            "if it is this one, give the source `accept: [unlike_tokenizer]`"
        )

    def bare(self, ids: NDArray[Any]) -> NDArray[Any]:
        """Return the ids less one marker at each end.

        Two at the start stay: a mixture would add none.
        """
        ids = ids[:-1] if len(ids) and ids[-1] == self.end else ids
        return ids[1:] if len(ids) and ids[0] == self.begin not in ids[1:2] else ids


class ForeignIds(DataError):
    """The document at `place` in a batch has an id that its tokenizer lacks."""

    place = 0
    reason = ""


class IdsEncoder:
    """Keeps the ids if the tokenizer is theirs, and else encodes their text. Thread-safe.

    Either way a document is known by the text of its bare ids, as its raw copy is.
    """

    def __init__(self, scheme: IdScheme, frozen: Frozen, engine: str, keeps_markers: bool) -> None:
        self._scheme, self._frozen, self._keeps_markers = scheme, frozen, keeps_markers
        self._is_own = frozen.tokenizer_record == scheme.frozen.tokenizer_record
        self._decoder = text_decoder(scheme.frozen)
        self.plain: TextEncoder = text_encoder(frozen, REFERENCE if self._is_own else engine)

    def content(self, item: Any) -> bytes:
        ids = self._scheme.bare(ids_of(item))
        return bytes(self._decoder.decode(ids, np.array([0, len(ids)]))[0])

    def encode(self, documents: Sequence[Any]) -> Encoded:
        if not documents:
            return Encoded(np.empty(0, np.uint32), np.empty(0, np.int64))
        has_mask = isinstance(documents[0], MaskedIds)
        rows = IdRows.of([document.ids for document in documents] if has_mask else documents)
        self._require_known(rows)
        scheme, lengths = self._scheme, rows.lengths
        ids = rows.ids.astype(scheme.frozen.dtype, copy=False)
        starts, stops = rows.edges[:-1], rows.edges[1:]
        ended = ids[stops - 1] == scheme.end
        bodies = lengths - ended
        is_twice = (bodies > 1) & (ids.take(starts + 1, mode="clip") == scheme.begin)
        begun = (bodies > 0) & (ids[starts] == scheme.begin) & ~is_twice
        inner = np.stack([starts + begun, stops - ended], axis=1).ravel()
        is_stored_bare = self._is_own and not self._keeps_markers
        contents = [] if is_stored_bare else self._decoder.decode(ids, inner)[::2]
        mask = np.concatenate([document.mask for document in documents]) if has_mask else None
        if not self._is_own:
            encoded = self._again(ids, contents)
            if self._keeps_markers:
                encoded = self._remarked(encoded, documents, begun.tolist(), ended.tolist())
        elif self._keeps_markers:
            encoded = Encoded(ids, lengths, mask, contents=contents)
        else:
            markers = np.concatenate([starts[begun], stops[ended] - 1])
            encoded = Encoded(without(ids, markers), bodies - begun, defers_hashes=True)
        notes = encoded.notes
        if not self._keeps_markers:
            notes.update({BEGUN: int(begun.sum()), ENDED: int(ended.sum())})
            others = ids[stops[~ended] - 1]
            for id_ in others[self._decoder.is_control[others]].tolist():
                notes[f"other_end_marker:{scheme.shown(id_)}"] += 1
            if ended.any() and not ended.all():
                notes["unended"] += int((~ended).sum())
            if not ended.all():
                notes["markers_inside"] += self._with_inner_markers(ids, inner, ~ended)
        for edges, step in ((stops - 1, -1), (starts, 1)):
            notes["trailing_padding"] += self._runs_from(ids, edges[lengths > 2], step)
        if self._decoder.is_lossy:
            notes[INEXACT_COPIES if self._is_own else "inexact_text"] += len(documents)
        return encoded

    def _runs_from(self, ids: NDArray[Any], edges: NDArray[np.int64], step: int) -> int:
        """Count the runs of one id from those ends of rows. A text may have a few equal marks."""
        count = 0
        for length in range(2, _PADDING_RUN + 1):
            edges = edges[ids.take(edges + step * (length - 1), mode="clip") == ids[edges]]
            if length == _CONTROL_RUN:
                is_control = self._decoder.is_control[ids[edges]]
                count, edges = int(is_control.sum()), edges[~is_control]
        return count + len(edges)

    def _with_inner_markers(
        self, ids: NDArray[Any], inner: NDArray[Any], asked: NDArray[Any]
    ) -> int:
        """Count the `asked` rows with a marker in their bodies, whose edges are `inner`."""
        places = np.flatnonzero((ids == self._scheme.end) | (ids == self._scheme.begin))
        counts = np.diff(places.searchsorted(inner))[::2]
        return int((asked & (counts > 0)).sum())

    def _require_known(self, rows: IdRows) -> None:
        if reason := self._scheme.foreign(rows.ids):
            error = ForeignIds(f"A document of source {self._scheme.source!r}: {reason}.")
            error.place = next(n for n, row in enumerate(rows) if self._scheme.foreign(row))
            error.reason = reason
            raise error

    def _again(self, ids: NDArray[Any], contents: list[Any]) -> Encoded:
        """Encode the texts with the other tokenizer, and count what they have lost."""
        texts = [str(content, "utf-8", "replace") for content in contents]
        plain, old_tokenizer = self.plain.encode(texts), self._scheme.frozen
        contents = [bytes(content) for content in contents]
        encoded = replace(plain, lengths=plain.lengths.copy())  # the audit reads `plain` as it is
        encoded.contents, encoded.made_from = contents, [(self.plain, texts, plain)]
        broken = (t.encode() != c for t, c in zip(texts, contents, strict=True) if "\ufffd" in t)
        encoded.notes["broken_characters"] += sum(broken)
        if (unknown := old_tokenizer.specials["unk"]) not in (
            None,
            old_tokenizer.specials["eos"],
            old_tokenizer.specials["bos"],
        ):
            encoded.notes["unknown_tokens"] += int((ids == unknown).sum())
        old = text_encoder(old_tokenizer, REFERENCE)
        for text in (text for text in texts if old.count_controls([text])):
            for token in old.controls.findall(text):
                is_lost = self._frozen.specials_as_text or not self.plain.controls.fullmatch(token)
                encoded.notes["controls_as_text"] += is_lost
        return encoded

    def _remarked(
        self, bare: Encoded, documents: Sequence[Any], begun: list[bool], ended: list[bool]
    ) -> Encoded:
        """Give the documents their masks, and the other tokenizer's markers in place of the old."""
        rows, masks, has_mask = [], [], isinstance(documents[0], MaskedIds)
        for place, ids in enumerate(bare.rows()):
            head, tail = (begun[place], ended[place]) if len(ids) else (False, False)
            rows += [self._marker("bos", head), ids, self._marker("eos", tail)]
            bare.lengths[place] += head + tail
            if has_mask and len(ids):
                old, mask = documents[place]
                body = slice(int(head), len(old) - tail)
                masks += [mask[: body.start], self._mask(old[body], mask[body]), mask[body.stop :]]
        bare.ids = np.concatenate(rows)
        bare.mask = np.concatenate([np.empty(0, np.uint8), *masks]) if has_mask else None
        if bare.mask is not None and len(bare.mask) != len(bare.ids):
            raise DataError(
                f"The masks of source {self._scheme.source!r} cannot be carried over to another "
                "tokenizer. Set `engine: reference` on that one, or mix it under its own."
            )
        return bare

    def _marker(self, name: str, is_there: bool) -> NDArray[np.uint32]:
        id_ = self._frozen.specials[name]
        if is_there and id_ is None:
            raise DataError(
                f"Documents of source {self._scheme.source!r} have a {name.upper()}, and the "
                f"mixture's tokenizer has none. Give that tokenizer `{name}:`."
            )
        return np.array(([id_] if is_there else []), np.uint32)

    def _mask(self, ids: NDArray[Any], mask: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Return the mask of the new ids. A token is trained if its last character was."""
        runs = [(flag, len([*run])) for flag, run in groupby(mask.tolist())]
        cuts = np.cumsum([length for _, length in runs])[:-1]
        # A character that is split between two runs goes to the later.
        ends = [len(self._decoder.text(ids[:cut]).rstrip("\ufffd")) for cut in cuts]
        new = vocabulary(self._frozen).encode(self._decoder.text(ids), add_special_tokens=False)
        lasts = [max(start, stop - 1) for start, stop in new.offsets]
        flags = np.array([flag for flag, _ in runs], np.uint8)
        return flags[np.searchsorted(np.array(ends, np.int64), lasts, side="right")]
