"""Preference pairs to the ids that TRL's DPO and reward trainers make of them.

A pair's body is its two sequences, each whole: prompt, chosen reply, prompt, rejected reply. The
prompt is as many of its own ids as both sequences begin with.
"""

from collections import Counter
from collections.abc import Callable
from functools import cache, cached_property, lru_cache, partial

import numpy as np
import orjson

from tokassets.base.errors import RecipeError
from tokassets.tokenizers.chat.encoder import ChatEncoder, chat_encoder
from tokassets.tokenizers.chat.messages import Chat, ChatPair, Pair, TextPair
from tokassets.tokenizers.chat.sandbox import TemplateLimit
from tokassets.tokenizers.chat.templates import RefusedChat
from tokassets.tokenizers.controls import markers_of
from tokassets.tokenizers.encoder import (
    CHOSEN,
    LOADED,
    REJECTED,
    UNTRAINED_IN_SIDE,
    Encoded,
    TextEncoder,
    text_encoder,
)
from tokassets.tokenizers.engines.admission import Ids
from tokassets.tokenizers.frozen import Frozen, vocabulary
from tokassets.tokenizers.masks import Mask


class PairEncoder:
    """A thread-safe encoder of pairs. `chats` is called only for a pair that has turns."""

    def __init__(self, plain: TextEncoder, chats: Callable[[], ChatEncoder]) -> None:
        self.plain = plain
        self._chats = chats

    def encode(self, pairs: list[Pair]) -> Encoded:
        """Encode pairs.

        A pair is dropped if its ids leave a reply empty, or the two replies equal.
        """
        encoded = Encoded(np.empty(0, np.uint32), np.zeros(len(pairs), np.int64))
        encoded.longer_sides = np.zeros(len(pairs), np.int64)
        sequences = self._of_texts(pairs, encoded) | self._of_chats(pairs, encoded)
        rows, masks = [encoded.ids], [np.empty(0, np.uint8)]
        for place, (prompt, chosen, rejected) in sorted(sequences.items()):
            shared = min(_shared(prompt, chosen), _shared(prompt, rejected))
            if len(chosen) == len(rejected) == _shared(chosen, rejected):
                encoded.dropped["equal_sides"] += 1
            elif shared in (len(chosen), len(rejected)):
                encoded.dropped["empty"] += 1
            else:
                try:
                    masks += self._masks(pairs[place], chosen, rejected, shared)
                except RefusedChat as error:
                    encoded.refused[place] = str(error)
                    continue
                rows += [chosen, rejected]
                encoded.lengths[place] = len(chosen) + len(rejected)
                encoded.longer_sides[place] = max(len(chosen), len(rejected))
                encoded.notes["prompt_ends_early"] += shared < len(prompt)
        encoded.ids = np.concatenate(rows)
        encoded.mask = np.concatenate(masks)
        encoded.refused = dict(sorted(encoded.refused.items()))
        return encoded

    def _masks(self, pair: Pair, chosen: Ids, rejected: Ids, shared: int) -> list[Mask]:
        """Return the mask of each side, in which only the replies after the prompt are trained."""
        masks = []
        for side, ids, value in (
            (pair.chosen, chosen, CHOSEN),
            (pair.rejected, rejected, REJECTED),
        ):
            mask = np.full(len(ids), value, np.uint8)
            if isinstance(side, Chat) and isinstance(pair.prompt, Chat):
                later = side.messages[len(pair.prompt.messages) :]
                if any(message["role"] != "assistant" for message in later):
                    is_between = self._chats().reply_mask(side, ids) == 0
                    if later[0]["role"] == "assistant":  # it starts where the prompt ends
                        is_between[: shared + int(is_between[shared:].argmin())] = False
                    mask[is_between] |= UNTRAINED_IN_SIDE
            mask[:shared] = 0
            masks.append(mask)
        return masks

    def _of_texts(self, pairs: list[Pair], encoded: Encoded) -> dict[int, list[Ids]]:
        """Encode pairs of texts with the tokenizer's markers, and an EOS on each side that lacks
        one.
        """
        text_pairs = {place: pair for place, pair in enumerate(pairs) if isinstance(pair, TextPair)}
        if not text_pairs:
            return {}
        eos, before, after = self._markers
        # Where text stays text, the EOS has to go in as an id.
        is_spelled = not self.plain.frozen.specials_as_text
        ending = vocabulary(self.plain.frozen).id_to_token(int(eos[0])) * is_spelled
        endings = [eos[:0], *[eos[:0] if is_spelled else eos] * 2]
        texts = {}
        for place, (prompt, *sides) in text_pairs.items():
            sides = [_unended(side, ending) for side in sides]
            encoded.notes["control_tokens_in_text"] += self.plain.count_controls(sides)
            texts[place] = [prompt, *(side + ending for side in sides)]
        return {
            place: [
                _framed(np.concatenate(row), before, after)
                for row in zip(ids, endings, strict=True)
            ]
            for place, ids in _encoded(self.plain, texts, encoded).items()
        }

    @cached_property
    def _markers(self) -> list[Ids]:
        """The EOS, and what the tokenizer puts before a text and after it."""
        from tokenizers import Tokenizer

        frozen = self.plain.frozen
        if (eos := frozen.specials["eos"]) is None:
            raise RecipeError(
                "Each side of a pair of plain texts ends with EOS, and the tokenizer names none. "
                "Give it `eos:`."
            )
        around = markers_of(Tokenizer.from_str(frozen.read_pretrained()))
        return [np.array(ids, np.uint32) for ids in ([eos], *around)]

    def _of_chats(self, pairs: list[Pair], encoded: Encoded) -> dict[int, list[Ids]]:
        chat_pairs = {place: pair for place, pair in enumerate(pairs) if isinstance(pair, ChatPair)}
        if not chat_pairs:
            return {}
        if not self.plain.frozen.has_chat_template:
            raise RecipeError(
                "Pairs of turns need a chat template, and the tokenizer has none. Give it one with "
                "`chat_template:`, or use an instruction-tuned model's tokenizer."
            )
        chats, texts = self._chats(), {}
        for place, (prompt, chosen, rejected) in chat_pairs.items():
            first, second = Counter[str](), Counter[str]()
            try:
                sides = [chats.checked(chosen, first).text, chats.checked(rejected, second).text]
                opening = chats.rendered(prompt, as_prompt=True).text if prompt.messages else ""
            except RefusedChat as error:
                encoded.refused[place] = str(error)
            except TemplateLimit as limit:
                encoded.refused[place], encoded.stopped_at = f"the chat template {limit}", place
                break
            else:
                texts[place] = [opening, *sides]
                if first or second:
                    encoded.notes.update(first | second)  # both hold the prompt
        return _encoded(chats.plain, texts, encoded)

    def content(self, item: Pair) -> bytes:
        """Return bytes that are equal for equal pairs, whether or not a row gave its prompt
        apart.
        """
        if isinstance(item, TextPair):
            return orjson.dumps([item.chosen, item.rejected])
        return b"\n".join(map(self._chats().content, item[1:]))


@lru_cache(maxsize=2)
def pair_encoder(frozen: Frozen, engine: str, variables: str = "{}") -> PairEncoder:
    """Return this process's encoder for the tokenizer. `variables` is JSON, for the template."""
    chats = cache(partial(chat_encoder, frozen, engine, "all", variables))
    return PairEncoder(text_encoder(frozen, engine), chats)


LOADED.append(pair_encoder)


def _encoded(
    plain: TextEncoder, texts: dict[int, list[str]], report: Encoded
) -> dict[int, list[Ids]]:
    """Return the ids of each pair's three texts, unless one is refused."""
    flat, places = [text for three in texts.values() for text in three], [*texts]
    bare = plain.encode_uncounted(flat)
    report.made_from.append((plain, flat, bare))
    report.notes.update(bare.notes)
    report.refused |= {places[number // 3]: reason for number, reason in bare.refused.items()}
    rows = bare.rows()
    return {p: rows[3 * n : 3 * n + 3] for n, p in enumerate(places) if p not in report.refused}


def _framed(ids: Ids, before: Ids, after: Ids) -> Ids:
    """Put the tokenizer's markers around some ids, but none before ids that begin with it."""
    is_begun = np.array_equal(ids[: len(before)], before)
    return np.concatenate([before[:0] if is_begun else before, ids, after])


def _unended(side: str, ending: str) -> str:
    """Return a side less its own EOS, after which a chat template may have put a line break."""
    bare = side.rstrip("\n")
    return bare.removesuffix(ending) if ending and bare.endswith(ending) else side


def _shared(first: Ids, second: Ids) -> int:
    """Return how many ids both begin with."""
    length = min(len(first), len(second))
    if first[:length].tobytes() == second[:length].tobytes():
        return length
    return int((first[:length] != second[:length]).argmax())
