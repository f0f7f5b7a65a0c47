"""Log-likelihoods of choices and of texts, by lm-evaluation-harness's conventions.

No batch holds more than one item, so an item's score does not depend on the shard that it is in.
"""

import inspect
import math
from collections.abc import Iterator
from itertools import takewhile
from os.path import commonprefix
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy

from tokassets.base.errors import DataError
from tokassets.models.items import ChoiceQuestion, QuestionScore, TextScore
from tokassets.models.pretrained import context_length, load_model, load_tokenizer, require_row


class Scorer:
    """A model in float32 that reads at most `max_length` tokens at once."""

    def __init__(self, folder: Path, max_length: int, device: str = "cpu") -> None:
        self._model = load_model(folder).to(device).eval()
        self._tokenizer = load_tokenizer(folder)
        self._window = min(max_length, context_length(self._model) or max_length)
        self._trims = "logits_to_keep" in inspect.signature(self._model.forward).parameters
        bos = self._tokenizer.bos_token_id
        self._first: int = self._tokenizer.eos_token_id if bos is None else bos
        if self._first is None:
            raise DataError(
                "The model's tokenizer has neither a BOS nor an EOS token to start a text with. "
                "Name one in its `tokenizer_config.json`."
            )
        # What the tokenizer puts after a text is left out: a choice would follow it.
        framed = self._tokenizer("a", return_special_tokens_mask=True)
        added = takewhile(bool, framed["special_tokens_mask"])
        self._opening: list[int] = framed["input_ids"][: len([*added])]

    def question(self, question: ChoiceQuestion) -> QuestionScore:
        """Score a question.

        The prompt is opened as the tokenizer opens any, and the choices share one context.
        """
        wholes = [self._encode(f"{question.prompt} {c}", self._opening) for c in question.choices]
        # A token that joins the prompt's end to a choice belongs to the choice.
        prompt = self._encode(question.prompt.rstrip(), self._opening)
        context = list(commonprefix([prompt, *wholes]))  # noqa: RUF071
        choices = [ids[len(context) :] for ids in wholes]
        if not (context and all(0 < len(ids) <= self._window for ids in choices)):
            raise DataError(
                f"A choice for {question.prompt[:80]!r} has no tokens, or more than the "
                f"{self._window:,} that fit. Remove the question, or raise `max_length`."
            )
        sequences = [((context + ids)[-self._window - 1 :], len(ids)) for ids in choices]
        return QuestionScore(
            answer=question.answer,
            nats=self._nats(sequences),
            tokens=[len(ids) for ids in choices],
            characters=[len(choice) for choice in question.choices],
        )

    def text(self, text: str) -> TextScore:
        """Score a text's tokens after one first token, whatever the tokenizer would put around
        them.
        """
        ids = self._encode(text, [self._first])
        plain = self._tokenizer.encode(text, add_special_tokens=False)
        return TextScore(
            nats=math.fsum(self._nats([part])[0] for part in rolling_windows(ids, self._window)),
            tokens=len(ids) - 1,
            bytes=len(text.encode()),
            lossless=self._tokenizer.backend_tokenizer.decode(plain, False) == text,
        )

    def _encode(self, text: str, opening: list[int]) -> list[int]:
        """Encode a text. `opening` comes first, and once: a rendered chat may spell it already."""
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=False)
        require_row(self._model, self._tokenizer, max([*opening, *ids], default=0))
        return ids if ids[: len(opening)] == opening else opening + ids

    @torch.inference_mode()
    def _nats(self, sequences: list[tuple[list[int], int]]) -> list[float]:
        """Return the negative log-likelihood of the last `count` ids of each sequence."""
        device = self._model.device
        width = max(len(ids) for ids, _ in sequences) - 1
        # A causal model never looks at padding on the right.
        inputs = [ids[:-1] + [0] * (width + 1 - len(ids)) for ids, _ in sequences]
        needed = width + 1 - min(len(ids) - count for ids, count in sequences)
        options = {"logits_to_keep": needed} if self._trims else {}
        batch = torch.tensor(inputs, device=device)
        logits = self._model(input_ids=batch, use_cache=False, **options).logits
        nats = []
        for row, (ids, count) in zip(logits, sequences, strict=True):
            stop = len(ids) - 1 - (width - len(row))
            targets = torch.tensor(ids[-count:], device=device)
            losses = cross_entropy(row[stop - count : stop], targets, reduction="none")
            nats.append(math.fsum(losses.tolist()))
        return nats


def device_of(rank: int) -> str:
    """Return the GPUs in turn, if there are any."""
    gpus = torch.cuda.device_count()
    return f"cuda:{rank % gpus}" if gpus else "cpu"


def rolling_windows(ids: list[int], window: int) -> Iterator[tuple[list[int], int]]:
    """Yield sequences, each with how many of its last ids to score: every id but the first, once.

    The last is filled up with context, so the model always reads `window` ids where it can.
    """
    for start in range(1, len(ids), window):
        stop = min(start + window, len(ids))
        yield ids[max(0, stop - window - 1) : stop], stop - start
