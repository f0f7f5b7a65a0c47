"""Log-likelihoods of choices and of texts, by lm-evaluation-harness's conventions.

No batch holds more than one item, so an item's score does not depend on the shard that it is in.
"""

import inspect
import math
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy

from tokassets.core.errors import DataError
from tokassets.models.items import Question, QuestionScore, TextScore
from tokassets.models.pretrained import context_length, load_model, load_tokenizer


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

    def question(self, question: Question) -> QuestionScore:
        context = self._encode(question.prompt.rstrip())
        choices = [self._encode(f"{question.prompt} {c}")[len(context) :] for c in question.choices]
        if not all(0 < len(ids) <= self._window for ids in choices):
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
        ids = self._encode(text)
        windows = rolling_windows([self._first, *ids], self._window)
        plain = self._tokenizer.encode(text, add_special_tokens=False)
        return TextScore(
            nats=math.fsum(self._nats([window])[0] for window in windows),
            tokens=len(ids),
            bytes=len(text.encode()),
            lossless=self._tokenizer.backend_tokenizer.decode(plain, False) == text,
        )

    def _encode(self, text: str) -> list[int]:
        has_first = text.startswith(self._tokenizer.decode(self._first))
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=not has_first)
        return ids

    @torch.inference_mode()
    def _nats(self, sequences: list[tuple[list[int], int]]) -> list[float]:
        """The negative log-likelihood of the last `count` ids of each sequence."""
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
    """The GPUs in turn, if there are any."""
    gpus = torch.cuda.device_count()
    return f"cuda:{rank % gpus}" if gpus else "cpu"


def rolling_windows(ids: list[int], window: int) -> Iterator[tuple[list[int], int]]:
    """Sequences, each with how many of its last ids to score: every id but the first, once.

    The last is filled up with context, so the model always reads `window` ids where it can.
    """
    for start in range(1, len(ids), window):
        stop = min(start + window, len(ids))
        yield ids[max(0, stop - window - 1) : stop], stop - start
