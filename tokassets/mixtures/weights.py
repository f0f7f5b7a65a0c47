"""The buckets that the values of `by` make, and their `weights`."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from fractions import Fraction

from tokassets.base.errors import DataError
from tokassets.base.findings import Question
from tokassets.base.printable import some
from tokassets.mixtures.routing import require_few
from tokassets.mixtures.settings import Mixture, WeightsFile, bucket_label
from tokassets.mixtures.targets import Leaf
from tokassets.sources.conditions import TRUTHS, number_of
from tokassets.sources.lists import NamedFile


def leaves_of(
    mixture: Mixture, surveys: Iterable[Mapping[str, set[str]]], files: Mapping[str, NamedFile]
) -> tuple[list[Leaf], list[Question]]:
    """Return the leaves, in the order of the declared buckets and then by name; and questions."""
    labels: dict[str, set[str]] = defaultdict(set)
    for name, surveyed in (item for survey in surveys for item in survey.items()):
        labels[name] |= surveyed
    leaves: list[Leaf] = []
    questions = []
    for name, bucket in mixture.strata.items():
        require_few(name, len(leaves) + len(labels[name]))
        weights: Mapping[str, Fraction | None] = dict.fromkeys(sorted(labels[name]))
        if bucket.weights is not None:
            given = bucket.weights
            if isinstance(given, WeightsFile):
                given = read_weights(files[f"{name}.weights"], bucket.by or [])
            weights, unused = _weights_by_label(name, given, [*weights])
            if unused and weights and mixture.when_short == "fail":
                problem = (
                    f"No document of bucket {name!r} has {len(unused):,} values that `weights` "
                    f"names, so the others would share their weight: {some([*map(repr, unused)])}"
                )
                questions.append(Question("absent_values", problem, "Give those a weight of 0."))
        own_leaves = [Leaf(f"{name}/{label}", name, w) for label, w in weights.items() if w != 0]
        leaves += own_leaves or [Leaf(name, name)]
    return leaves, questions


def _plain(label: str) -> tuple[str | float, ...]:
    """Return a key that is the same for labels that spell one number or truth in different ways."""
    words = (p.lower() if p.lower() in (*TRUTHS, "null") else p for p in label.split("/"))
    return tuple(word if (number := number_of(word)) is None else number for word in words)


def _weights_by_label(
    bucket: str, given: Mapping[str, Decimal], labels: list[str]
) -> tuple[dict[str, Fraction], list[str]]:
    """Return each label's weight, and the keys with a weight that no label has."""
    counts = Counter(map(_plain, given))
    spellings = {_plain(key): key for key in given if counts[_plain(key)] == 1}
    keys = {label: label if label in given else spellings.get(_plain(label)) for label in labels}
    if lacking := [label for label, key in keys.items() if key is None]:
        folded = {key.casefold(): key for key in given}.get(lacking[0].casefold())
        raise DataError(
            f"`weights` of bucket {bucket!r} lacks {some([*map(repr, lacking)])}"
            + (f" (it has {folded!r}, and letter case counts)" if folded else "")
            + ". Give each value a weight; 0 leaves it out."
        )
    used = set(keys.values())
    weights = {label: Fraction(given[str(key)]) for label, key in keys.items()}
    return weights, [key for key, weight in given.items() if weight and key not in used]


def read_weights(file: NamedFile, by: Sequence[str]) -> dict[str, Decimal]:
    weights: dict[str, Decimal] = {}
    forms: dict[bool, Decimal] = {}  # the last weight with a % sign, and the last without one
    for line, row in file.rows([*by, "weight"]):
        label = bucket_label(tuple(row[name] or "null" for name in by))
        if label in weights:
            raise file.error(f"{label!r} has a weight already; remove one of the two rows", line)
        if not (cell := row["weight"]):
            raise file.error(f"{label!r} has no weight; give it one, or 0 to leave it out", line)
        number = cell.removesuffix("%").strip()
        if not re.fullmatch(r"[1-9]\d{0,2},\d{3}", number):  # which might be thousands
            number = number.replace(",", ".")
        if not re.fullmatch(r"(\d{1,30}\.?\d{0,30}|\.\d{1,30})([eE][-+]?\d{1,2})?", number):
            raise file.error(f"the weight {cell!r:.60} is not a number such as 0.25 or 1200", line)
        weights[label] = Decimal(number) / (100 if cell.endswith("%") else 1)
        if weights[label]:
            forms[cell.endswith("%")] = Decimal(number)
        if len(forms) > 1:
            problem = f"it has weights both as {forms[True]}% and as {forms[False]}"
            raise file.error(f"{problem}; write all with a % sign, or none", line)
    return weights
