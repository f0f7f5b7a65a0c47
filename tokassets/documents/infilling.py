"""Fill-in-the-middle: a text is cut at two characters, and its middle moves to the end.

PSM    PREFIX prefix SUFFIX suffix MIDDLE middle
SPM    PREFIX SUFFIX suffix MIDDLE prefix middle

Of a text with control tokens, only one stretch between two of those is rearranged.
"""

from itertools import chain, pairwise
from typing import Self

import numpy as np
from pydantic import Field, model_validator
from xxhash import xxh3_64_intdigest

from tokassets.base.errors import RecipeError
from tokassets.base.randomness import derive_seed, random_keys
from tokassets.base.settings import Count, SettingError, Settings, Text
from tokassets.tokenizers.controls import added_tokens
from tokassets.tokenizers.encoder import Encoded, TextEncoder
from tokassets.tokenizers.engines.admission import Ids
from tokassets.tokenizers.frozen import Frozen, vocabulary

# Put before a part and taken off its ids, where a tokenizer would begin the part with a space.
_LEAD = "\U0010fffd"


class Fim(Settings):
    """The settings of fill-in-the-middle, as Megatron and StarCoder do it."""

    rate: float = Field(0.5, ge=0, le=1, description="This share of the documents is rearranged.")
    spm_rate: float = Field(
        0.5,
        ge=0,
        le=1,
        description="In this share of the rearranged documents, the suffix comes before the "
        "prefix.",
    )
    prefix: Text = Field(
        "<fim_prefix>", description="This control token opens a rearranged document."
    )
    suffix: Text = Field("<fim_suffix>", description="This control token goes before the suffix.")
    middle: Text = Field("<fim_middle>", description="This control token goes after the suffix.")
    seed: Count = Field(
        0, description="The seed and a document's text decide its cuts and its order."
    )

    @property
    def markers(self) -> list[str]:
        return [self.prefix, self.suffix, self.middle]

    @model_validator(mode="after")
    def _has_three_markers(self) -> Self:
        if len(set(self.markers)) < len(self.markers):
            raise SettingError("`prefix`, `suffix` and `middle` must be three different tokens")
        return self


def check_infilling(fim: Fim, frozen: Frozen, source: str, tokenizer: str) -> None:
    added = added_tokens(vocabulary(frozen))
    if missing := [marker for marker in fim.markers if marker not in added]:
        similar = [token for token in added if "fim" in token.lower() and token not in fim.markers]
        raise RecipeError(
            f"Source {source!r} has `fim`, and tokenizer {tokenizer!r} has no control token "
            f"{missing[0]!r}. Give the tokenizer `add_tokens: {missing}`, or name its own as "
            "`prefix`, `suffix` and `middle` in `fim`"
            + (f"; it has {', '.join(similar[:6])}." if similar else ".")
        )
    if _lead_of(frozen) is None:
        raise RecipeError(
            f"Source {source!r} has `fim`, and tokenizer {tokenizer!r} cannot continue a word or "
            "keep a space across a cut. Remove `fim`, or use a tokenizer that keeps text as it is."
        )


def _lead_of(frozen: Frozen) -> str | None:
    """Return what a part must be encoded after to go on from the part before it; None if nothing
    does.
    """

    def ids(text: str) -> list[int]:
        return list(vocabulary(frozen).encode(text, add_special_tokens=False).ids)

    def joins(lead: str, part: str) -> bool:
        after = ids(lead + part)[len(ids(lead)) :]
        return frozen.decode(ids("a") + after) == frozen.decode(ids("a" + part))

    return next((lead for lead in ("", _LEAD) if joins(lead, "t") and joins(lead, " t")), None)


class InfillEncoder:
    """A document's ids depend on its text and the settings alone, and it equals its original."""

    content = staticmethod(str.encode)

    def __init__(self, plain: TextEncoder, fim: Fim) -> None:
        self.plain = plain
        self._fim = fim
        tokenizer = vocabulary(plain.frozen)
        self._markers = [np.array([tokenizer.token_to_id(m)], np.uint32) for m in fim.markers]
        self._lead = _lead_of(plain.frozen) or ""
        self._lead_ids = plain.reference_ids(self._lead)

    def encode(self, texts: list[str]) -> Encoded:
        """Cut and encode the texts.

        A text stays as it is, and is counted, if its parts could not be told apart again.
        """
        plans = self._plans(texts)
        parts = [part for text_parts, _ in plans for part in text_parts]
        bare = self.plain.encode_uncounted(parts)
        encoded = Encoded(bare.ids, np.zeros(len(texts), np.int64))
        encoded.made_from.append((self.plain, parts, bare))
        encoded.notes.update(bare.notes)
        encoded.notes["control_tokens_in_text"] += self.plain.count_controls(texts)
        ids, rows, start = bare.rows(), [bare.ids[:0]], 0
        for place, (text_parts, is_spm) in enumerate(plans):
            numbers = range(start, start := start + len(text_parts))
            row = ids[numbers[0]]
            reason = next((bare.refused[n] for n in numbers if n in bare.refused), None)
            if reason is None and len(text_parts) > 1:
                if (
                    arranged := self._arranged(text_parts, ids[numbers[0] : start], is_spm)
                ) is not None:
                    encoded.notes["fim_spm" if is_spm else "fim_psm"] += 1
                    row = arranged
                else:
                    whole = self.plain.encode_uncounted([texts[place]])
                    encoded.notes["fim_left_whole"] += 1
                    row, reason = whole.rows()[0], whole.refused.get(0)
            if reason is not None:
                encoded.refused[place] = reason
                continue
            encoded.lengths[place] = len(row)
            rows.append(row)
        encoded.ids = np.concatenate(rows)
        return encoded

    def _plans(self, texts: list[str]) -> list[tuple[list[str], bool]]:
        """Return, for each text, itself or its five parts, and whether the suffix goes first."""
        seed = derive_seed("fim", self._fim.seed)
        hashes = np.array([xxh3_64_intdigest(text.encode(), seed) for text in texts], np.uint64)
        draws = random_keys(hashes[:, None], np.tile(np.arange(4), (len(texts), 1))).tolist()
        plans = []
        for text, (whether, order, *places) in zip(texts, draws, strict=True):
            parts = [text]
            if whether < self._fim.rate * 2**64:
                start, stop = self._stretch(text, places[0] % (len(text) + 1))
                inner = sorted(start + place % (stop - start + 1) for place in places)
                cuts = [0, start, *inner, stop, len(text)]
                parts = [(self._lead if 0 < a < b else "") + text[a:b] for a, b in pairwise(cuts)]
            plans.append((parts, order < self._fim.spm_rate * 2**64))
        return plans

    def _stretch(self, text: str, place: int) -> tuple[int, int]:
        """Return the stretch between control tokens that has `place`, or else the longest."""
        if self.plain.frozen.specials_as_text or not self.plain.count_controls([text]):
            return 0, len(text)
        spans = (match.span() for match in self.plain.controls.finditer(text))
        edges = [0, *chain.from_iterable(spans), len(text)]
        stretches = [*zip(edges[::2], edges[1::2], strict=True)]
        around = ((start, stop) for start, stop in stretches if start <= place < stop)
        return next(around, max(stretches, key=lambda stretch: stretch[1] - stretch[0]))

    def _arranged(self, parts: list[str], ids: list[Ids], is_spm: bool) -> Ids | None:
        for place in range(1, len(parts)):
            if self._lead and parts[place] and any(parts[:place]):
                lead, ids[place] = np.split(ids[place], [len(self._lead_ids)])
                if not np.array_equal(lead, self._lead_ids):
                    return None
        (head, prefix, middle, suffix, tail), (opening, before, after) = ids, self._markers
        order = [before, suffix, after, prefix] if is_spm else [prefix, before, suffix, after]
        row: Ids = np.concatenate([head, opening, *order, middle, tail])
        is_marker = (row == opening) | (row == before) | (row == after)
        return row if np.count_nonzero(is_marker) == len(self._markers) < len(row) else None
