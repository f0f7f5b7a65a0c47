"""What an evaluation scores, the scores of single items, and the figures that sum them up."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tokassets.base.errors import DataError, RecipeError
from tokassets.documents.kinds import TextKind
from tokassets.reading.gather import gather_ids
from tokassets.reading.stream import Stream
from tokassets.sources.corrections import corrected_identities
from tokassets.sources.pieces import Piece, digest
from tokassets.sources.reader import Corpus, PieceReader


@dataclass(frozen=True)
class ChoiceQuestion:
    prompt: str
    choices: list[str]
    answer: int


@dataclass(frozen=True)
class QuestionScore:
    """The negative log-likelihood and the length of each choice of one question."""

    answer: int
    nats: list[float]
    tokens: list[int]
    characters: list[int]


@dataclass(frozen=True)
class TextScore:
    nats: float
    tokens: int
    bytes: int
    lossless: bool  # the tokens decode to the text again


@dataclass
class Items:
    """What an evaluation scores."""

    questions: list[ChoiceQuestion] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)

    @property
    def bytes(self) -> int:
        """A measure of the work."""
        asked = (q.prompt + choice for q in self.questions for choice in q.choices)
        return sum(len(text.encode()) for text in (*asked, *self.texts))

    def shard(self, place: int, count: int) -> "Items":
        """Return one of `count` consecutive parts."""

        def part(length: int) -> slice:
            return slice(length * place // count, length * (place + 1) // count)

        return Items(self.questions[part(len(self.questions))], self.texts[part(len(self.texts))])


@dataclass
class Scores:
    """One model's scores, in the order of the items."""

    questions: list[QuestionScore] = field(default_factory=list)
    texts: list[TextScore] = field(default_factory=list)


Figures = dict[str, float | None]


def merge(shards: list[Scores]) -> Scores:
    return Scores(
        [score for shard in shards for score in shard.questions],
        [score for shard in shards for score in shard.texts],
    )


def summarize(scores: Scores) -> Figures:
    """Return the figures of some scores. A standard error is None where there is only one item."""
    return (_accuracies(scores.questions) if scores.questions else {}) | (
        _likelihoods(scores.texts) if scores.texts else {}
    )


def figures_by_text(scores: Scores, counts: Mapping[str, int]) -> Figures:
    """Return the bits per byte of each of several texts, whose documents follow each other."""
    figures, start = Figures(), 0
    for label, count in counts.items():
        of_text = _likelihoods(scores.texts[start : start + count])
        figures |= {
            f"{label}:{name}": of_text[name] for name in ("bits_per_byte", "bits_per_byte_stderr")
        }
        start += count
    return figures


def _accuracies(scores: list[QuestionScore]) -> Figures:
    figures: Figures = {"questions": len(scores)}
    for name, lengths in (
        ("accuracy", [[1] * len(score.nats) for score in scores]),
        ("accuracy_per_token", [score.tokens for score in scores]),
        ("accuracy_per_character", [score.characters for score in scores]),
    ):
        right = []
        for score, divisors in zip(scores, lengths, strict=True):
            costs = [nats / length for nats, length in zip(score.nats, divisors, strict=True)]
            right.append(float(costs.index(min(costs)) == score.answer))
        figures[name], figures[f"{name}_stderr"] = statistics.fmean(right), _stderr(right)
    return figures


def _likelihoods(scores: list[TextScore]) -> Figures:
    nats = math.fsum(score.nats for score in scores)
    tokens, size = sum(score.tokens for score in scores), sum(score.bytes for score in scores)
    # The error of a ratio of sums, with documents as the sample (the delta method).
    scale = len(scores) / (size * math.log(2))
    deviations = [(score.nats - score.bytes * nats / size) * scale for score in scores]
    return {
        "documents": len(scores),
        "bytes": size,
        "tokens": tokens,
        "nll_per_token": nats / tokens if tokens else None,
        "perplexity": math.exp(min(nats / tokens, 700)) if tokens else None,
        "bits_per_byte": nats / (size * math.log(2)),
        "bits_per_byte_stderr": _stderr(deviations),
    }


def _stderr(sample: list[float]) -> float | None:
    return statistics.stdev(sample) / math.sqrt(len(sample)) if len(sample) > 1 else None


def items_identity(corpus: Corpus, pieces: Sequence[Piece]) -> str:
    """Return a hash of all that decides what is read from the pieces."""
    return digest(corpus.reading(), corrected_identities(corpus, pieces))


def read_texts(corpus: Corpus, pieces: Sequence[Piece]) -> list[str]:
    if not isinstance(corpus.kind, TextKind):
        raise RecipeError(
            f"`text` is {corpus.name!r}, a source of chats. Give a source of text, or the "
            "validation split of a mixture of these chats."
        )
    texts = [t for p in pieces for batch in PieceReader(corpus, p) for t in batch.documents]
    if not texts:
        raise DataError(
            f"{corpus.name!r} has no text in the field {corpus.source.text!r}. To read another "
            "field, declare it as a source with `text:`."
        )
    return texts


def split_texts(stream: Stream) -> list[str]:
    """Return the documents of a mixture's split, decoded without their markers."""
    if stream.table.framing.has_pairs:
        raise DataError(f"The split {stream.split!r} has preference pairs. Score one of text.")
    texts = [text for text in _decoded(stream) if text]
    if not texts:
        raise DataError(f"The split {stream.split!r} is empty. Raise the mixture's `holdout`.")
    return texts


def _decoded(stream: Stream) -> Iterator[str]:
    table = stream.table
    for row in range(len(stream)):
        spans = stream.rows(row, row + 1).spans
        ids, start = gather_ids(spans, table.framing, table.bodies), int(spans["begins"][0])
        yield table.tokenizer.decode(ids[start : start + int(spans["body"][0])].tolist())
