"""What a mixture asks that no filter can: of its markers, its sources' notes and its targets."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from tokassets.base.findings import NOTABLE_SHARE, Findings, Question
from tokassets.base.printable import some
from tokassets.mixtures.chain import LinkedMixture
from tokassets.mixtures.manifest import MixtureManifest
from tokassets.mixtures.settings import Mixture
from tokassets.recipe.stage import Context
from tokassets.shards.manifest import ShardSummary
from tokassets.sources.cells import truth_of
from tokassets.sources.conditions import bounds_of, values_of
from tokassets.sources.notes import (
    BEGUN,
    ENDED,
    IN_SPLIT,
    INEXACT_COPIES,
    MARGIN,
    SPELLED_END,
    SPELLED_TURNS,
    UNDESIRABLE,
)
from tokassets.sources.split_fields import is_training
from tokassets.store.manifest import Amount
from tokassets.tokenizers.frozen import Frozen, vocabulary

_LEAST_COPIED = 10  # documents; smaller files may well be equal
_MOST_MISSES = 5  # that one question names


def marker_questions(mixture: LinkedMixture[Any], frozen: Frozen) -> list[Question]:
    if not (mixture.takes_markers and frozen.adds_bos and mixture.needs_begin_marker):
        return []
    problem = "The tokenizer puts BOS before every prompt, and no document would begin with it"
    return [_of_begin(problem)]


def _of_begin(problem: str) -> Question:
    remedy = (
        "To train as the model will be used, give the mixture `begin_document: bos`. For none, "
        "give it `begin_document: null`."
    )
    return Question("begin_marker", problem, remedy, answered_by="begin_document")


def source_note_questions(mixture: LinkedMixture[Any], context: Context) -> Iterator[Question]:
    """Yield the questions of those notes of its sources that only matter in some mixtures."""
    settings, frozen = mixture.settings, mixture.tokenizer.frozen(context)
    compares = settings.dedup or settings.holdout or settings.after
    meets_others = settings.exclude or (compares and len(mixture.sources) > 1)
    for source in mixture.pooled_sources:
        details, name = context.manifest(mixture.shards_of(source)).details, source.name
        notes, questions = details.notes, []
        if begun := notes.get(BEGUN):
            is_moved = settings.end_document is not None and not notes.get(ENDED)
            if mixture.needs_begin_marker and not (is_moved or frozen.adds_bos):
                problem = f"{begun:,} documents of {name!r} begin with a marker, and would lose it"
                questions.append(_of_begin(problem))
        if meets_others and (count := notes.get(INEXACT_COPIES)):
            problem = (
                f"The tokenizer of {name!r} does not give back every text as it was, so a raw copy "
                f"of one of its {count:,} documents may pass for another text"
            )
            questions.append(Question(INEXACT_COPIES, problem, "Use the raw text, if you have it."))
        for note, count in notes.items() if mixture.gives_tokens else ():
            kind, _, detail = note.partition(":")
            field, _, value = detail.rpartition("=")
            example = f"{name}/{details.examples[note]}" if note in details.examples else ""
            if kind == MARGIN:
                problem = f"{count:,} pairs have a `margin`, which no `layout` holds"
                remedy = "To train on it, export with `format: rows`."
                questions.append(Question(MARGIN, problem, remedy, example))
            elif kind == SPELLED_END and vocabulary(frozen).token_to_id(detail) is None:
                questions.append(_of_foreign_marker(name, detail))
            elif kind == SPELLED_TURNS and not source.kind.has_mask:
                end = frozen.marker(settings.end_document, "end_document")
                is_doubled = end is not None and end == vocabulary(frozen).token_to_id(detail)
                questions += [_of_rendered_chats(name, detail)] if is_doubled else []
            elif kind == UNDESIRABLE and not _drops(settings, name, field, value):
                problem = f"{count:,} rows have `{field}: {value}`, which marks a reply to avoid"
                remedy = f"To leave them out, give the mixture `drop: {{{field}: [{value}]}}`."
                questions.append(Question(UNDESIRABLE, problem, remedy, example))
        questions += _of_test_rows(settings, name, notes)
        questions += [] if settings.dedup else _of_equal_files(name, details.shards)
        yield from (one for one in questions if one.name not in source.settings.accept)


def _of_foreign_marker(source: str, marker: str) -> Question:
    problem = (
        f"Most of the first texts of {source!r} end with `{marker}`, which is no token of this "
        "tokenizer, and would be trained as text"
    )
    remedy = (
        "If it is another model's marker, remove it and that model's others where the source "
        f"prints them, as in `template: \"{{{{ text | replace('{marker}', '') }}}}\"`."
    )
    return Question("foreign_markers", problem, remedy)


def _of_rendered_chats(source: str, marker: str) -> Question:
    problem = (
        f"Most of the first texts of {source!r} have `{marker}` inside and at their end, as "
        "rendered chats do, and would get a second one"
    )
    remedy = "Give the source the turns in `chat`, or the mixture `end_document: null`."
    return Question("doubled_marker", problem, remedy)


def _of_equal_files(source: str, shards: Sequence[ShardSummary]) -> Iterator[Question]:
    """Ask about the files that have the very content of another."""
    alike: dict[str, dict[str, None]] = defaultdict(dict)
    for shard in shards:
        if shard.documents >= _LEAST_COPIED:
            alike[shard.fingerprint][shard.path] = None
    if groups := sorted({" = ".join(sorted(paths)) for paths in alike.values() if len(paths) > 1}):
        problem = (
            f"Files of {source!r} have the same content, and would all be read: {some(groups)}"
        )
        remedy = "Remove the copies, or give the mixture `dedup: true`."
        yield Question("copied_files", problem, remedy)


def _of_test_rows(mixture: Mixture, source: str, notes: dict[str, int]) -> Iterator[Question]:
    """Ask about the rows that a field puts in another split than the training rows beside them."""
    by_field: dict[str, dict[str, int]] = defaultdict(dict)
    for note, count in notes.items():
        kind, _, detail = note.partition(":")
        if kind == IN_SPLIT:
            field, _, value = detail.rpartition("=")
            by_field[field][value] = count
    for field, counts in by_field.items():
        held = [v for v in counts if not (is_training(v) or _drops(mixture, source, field, v))]
        if held and any(map(is_training, counts)):
            problem = (
                f"{sum(map(counts.__getitem__, held)):,} rows of {source!r} are validation or test "
                f"data by their `{field}`, and would be trained on"
            )
            line = f"`drop: {{{field}: [{', '.join(held)}]}}`"
            yield Question("test_rows", problem, f"To leave them out, give the mixture {line}.")


def _drops(mixture: Mixture, source: str, field: str, value: str) -> bool:
    """Say whether no bucket takes the rows with that value, or one takes them on purpose."""
    judged = set()
    for rule in (rule for rule in mixture.rules() if rule.field == field):
        listed = [one for one in values_of(rule.condition) if one is not None]
        is_listed = value in listed or truth_of(value) in {truth_of(one) for one in listed} - {None}
        if rule.verb == "keep" or is_listed or bounds_of(rule.condition):
            judged.add(rule.bucket)
    return None in judged or all(
        name in judged or field in (bucket.by or ()) or bucket.weight == 0
        for name, bucket in mixture.strata.items()
        if source in bucket.sources
    )


def missed_targets(manifest: MixtureManifest) -> Findings:
    """Ask about the declared buckets that whole documents leave well short of their targets."""
    unit, findings = manifest.settings.unit.replace("_", " "), Findings()
    for name, split in manifest.details.splits.items():
        targets, misses = Counter[str](), Counter[str]()
        for label, bucket in () if name in manifest.details.borrowed else split.buckets.items():
            targets[label.partition("/")[0]] += bucket.target
            misses[label.partition("/")[0]] += bucket.miss
        notable = [
            (n, miss) for n, miss in misses.most_common() if miss > NOTABLE_SHARE * targets[n]
        ]
        if not notable:
            continue
        said = [f"{label!r} by {miss:,} of {targets[label]:,}" for label, miss in notable]
        problem = f"No document is cut, so {name} misses its {unit}: {some(said, _MOST_MISSES)}"
        # A validation is small, and serves as well if it is a little smaller.
        is_lopsided = any(
            miss > max(targets[label] / 2, NOTABLE_SHARE * targets.total())
            for label, miss in notable
        )
        if name == "train" or is_lopsided:
            remedy = f"Raise `{'size' if name == 'train' else 'holdout'}`, or set `max_tokens`."
            findings.questions.append(Question("missed_target", problem, remedy))
        else:
            findings.notes.append(f"{problem}.")
    return findings


def remainder_questions(manifest: MixtureManifest) -> list[Question]:
    """Ask where only a begin marker parts documents, since a remainder has none."""
    settings = manifest.settings
    if not settings.has_remainders or settings.end is not None or settings.begin is None:
        return []
    count = manifest.ledger.added.get("remainders", Amount()).rows
    problem = f"Up to {count:,} remainders of documents would run on from the text before them"
    remedy = "To leave them out, add `partly_read: skip` to `after`."
    return [Question("unparted_remainders", problem, remedy)]
