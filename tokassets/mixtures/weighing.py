"""A mixture's `weights`, which take the place of those of its buckets."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal

from tokassets.base.findings import Question
from tokassets.base.printable import some
from tokassets.base.settings import SettingError
from tokassets.mixtures.settings import Bucket, Mixture, WeightsFile
from tokassets.mixtures.weights import read_weights
from tokassets.recipe.outcome import M
from tokassets.recipe.stage import Context, Resolved, Stage
from tokassets.sources.lists import NamedFile

WEIGHTS = "weights"  # among a mixture's named files


@dataclass(frozen=True)
class FoundWeights:
    weights: dict[str, Decimal] | None  # by bucket as it is built; None if there are none yet
    questions: list[Question]  # for the mixture that takes them


class WeighingStage(Stage[M, Resolved]):
    """A stage that finds weights for a mixture."""

    noun = "sweep"

    @abstractmethod
    def found_weights(self, context: Context) -> FoundWeights: ...


def with_weights(
    mixture: Mixture, weights: Mapping[str, Decimal], files: Mapping[str, NamedFile]
) -> Mixture:
    """Return a mixture whose buckets have those weights. A value of `by` is `BUCKET/VALUE`.

    They must name every bucket, unless all are 0. Raise `SettingError` where they do not fit.
    """
    strata, by_value = mixture.strata, defaultdict[str, dict[str, Decimal]](dict)
    for name, weight in weights.items():
        bucket, is_value, value = name.partition("/")
        if bucket not in strata or (is_value and not strata[bucket].by):
            raise SettingError(f"there is no bucket {name!r}, only {some([*strata])}", WEIGHTS)
        if is_value and bucket in weights:
            raise SettingError(f"{bucket!r} and {name!r} both have a weight; give one", WEIGHTS)
        if is_value:
            by_value[bucket][value] = weight
    lacking = [name for name in strata if name not in weights and name not in by_value]
    if lacking := [name for name in lacking if strata[name].weight != 0 and any(weights.values())]:
        problem = f"{some([*map(repr, lacking)])} would keep a weight on another scale"
        raise SettingError(f"{problem}; give every bucket one, or 0 to leave it out", WEIGHTS)
    if any(weights.values()) and (counted := [name for name in strata if strata[name].passes]):
        problem = f"bucket {counted[0]!r} has `passes`; give the buckets `weight` instead"
        raise SettingError(problem, WEIGHTS)

    buckets = dict(strata)
    for name in strata.keys() & weights.keys():
        buckets[name] = strata[name].model_copy(update={"weight": weights[name], "passes": None})
    for name, values in by_value.items():
        update: dict[str, object] = {"weight": sum(values.values()), "passes": None}
        if any(values.values()):
            left_out = _left_out(strata[name], files.get(f"{name}.weights"))
            update |= {"weights": left_out | values, "alpha": Decimal(1)}
        elif not any(weights.values()):
            problem = f"to leave out values of {name!r}, `drop` them, or weigh all its others too"
            raise SettingError(problem, WEIGHTS)
        buckets[name] = strata[name].model_copy(update=update)
    if all(bucket.weight == 0 for bucket in buckets.values()):
        raise SettingError("every weight is 0; raise one", WEIGHTS)
    # A file stays, so that its digest is in the fingerprint.
    kept = mixture.weights if isinstance(mixture.weights, WeightsFile) else None
    return mixture.model_copy(update={"buckets": buckets, "sources": None, "weights": kept})


def _left_out(bucket: Bucket, file: NamedFile | None) -> dict[str, Decimal]:
    """Return the values to which a bucket's own `weights` give 0."""
    own = bucket.weights if isinstance(bucket.weights, dict) else {}
    if file:
        own = read_weights(file, bucket.by or [])
    return {value: weight for value, weight in own.items() if not weight}
