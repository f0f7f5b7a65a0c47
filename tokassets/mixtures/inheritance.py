"""What a stage of a run hands on to every later one, and how `lift` ends it.

A stage inherits twice. As the recipe loads, it gets the settings of the entry that its `after`
names. As it is built, it gets those that the build which was read has recorded, lists included.
"""

from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

from pydantic import ValidationError

from tokassets.base.errors import DataError
from tokassets.base.findings import Question
from tokassets.base.printable import some
from tokassets.base.settings import SettingError, as_list
from tokassets.decontamination.manifest import Decontamination
from tokassets.mixtures.filters.base import FILTERS
from tokassets.mixtures.manifest import HandedOn
from tokassets.mixtures.settings import MARKERS, Mixture

BANS = ("drop", "exclude", "decontaminate")  # they add up; a stage's own value replaces any other
BUCKET_DROP = "buckets"
_ANSWERS_HANDED_ON = ("empty_list", "near_misses", "pages_below", "stray_documents", "*_lacks_*")


def handed_on_by(mixture: Mixture) -> list[HandedOn]:
    """Return what later stages get of a mixture's settings."""
    given = mixture.identity()
    items = [
        HandedOn(f"drop.{name}", "drop", {name: part})
        for name, condition in given.get("drop", {}).items()
        for part in _parts(condition)
    ]
    items += [
        HandedOn(f"keep.{name}", "keep", {name: c}) for name, c in given.get("keep", {}).items()
    ]
    items += [HandedOn(f"exclude.{entry}", "exclude", entry) for entry in mixture.exclude or ()]
    if benchmarks := mixture.decontaminate:
        items += [
            HandedOn(f"decontaminate.{name}", "decontaminate", {name: benchmarks.threshold})
            for name in benchmarks.against
        ]
    if mixture.match == "prompt" and mixture.exclude:
        items.append(HandedOn("match", "match", mixture.match))
    settings = [kind.setting for kind in FILTERS if kind.is_inherited and kind.of(mixture)]
    items += [HandedOn(setting, setting, given[setting]) for setting in settings]
    return [*items, *bucket_drops(given.get("buckets") or {})]


def needs_other_stages(item: HandedOn) -> bool:
    """Say whether only the recipe can ask for an item, since assets must be there for it."""
    is_near = item.setting == "dedup" and isinstance(item.value, dict)
    return is_near or item.setting in ("exclude", "decontaminate")


def _parts(condition: Any) -> list[Any]:
    """Return the alternatives of a condition's JSON. Its plain values together are one."""
    rules = [part for part in as_list(condition) if isinstance(part, dict)]
    values = [part for part in as_list(condition) if not isinstance(part, dict)]
    return [*rules, values] if values else rules


def bucket_drops(buckets: dict[str, dict[str, Any]]) -> Iterator[HandedOn]:
    for name, bucket in buckets.items():
        for field, condition in bucket.get("drop", {}).items():
            for source in bucket["sources"]:
                spared = [
                    label
                    for label, other in buckets.items()
                    if source in other["sources"] and not _repeats(other, field, condition)
                ]
                value = {"source": source, "field": field, "spared": spared}
                yield HandedOn(
                    f"{name}.drop.{field}", BUCKET_DROP, value | {"drop": _shape(condition)}
                )


def _shape(condition: Any) -> list[Any]:
    """Return a condition's alternatives, in which any list stands for any other."""
    return [{"file": None} if is_list(part) else part for part in as_list(condition)]


def is_list(part: Any) -> bool:
    return isinstance(part, dict) and "file" in part


def _repeats(owner: dict[str, Any], field: str, condition: Any) -> bool:
    repeated = _shape(owner.get("drop", {}).get(field, []))
    return all(part in repeated for part in _shape(condition))


def _is_lifted(item: HandedOn, name: str) -> bool:
    if item.setting == BUCKET_DROP:
        return name in (item.name, "drop", f"drop.{item.value['field']}")
    return name in (item.name, item.setting)


def unlifted(items: Iterable[HandedOn], mixture: Mixture) -> list[HandedOn]:
    return [item for item in items if not any(_is_lifted(item, n) for n in mixture.lift or ())]


def require_liftable(items: Sequence[HandedOn], mixture: Mixture) -> None:
    for name in mixture.lift or ():
        if not any(_is_lifted(item, name) for item in items):
            names = some(sorted({item.name for item in items}), 20) or "nothing"
            raise DataError(f"`lift` names {name!r}, and earlier stages hand on {names}.")


def with_inherited(mixture: Mixture, items: Sequence[HandedOn]) -> Mixture:
    """Return a mixture's settings with those items too. Raise `SettingError` where they clash."""
    own, values = mixture.identity(), dict[str, Any]()
    for item in (item for item in items if item.setting not in (BUCKET_DROP, "match")):
        setting = item.setting
        if setting not in Mixture.declared_fields():
            raise SettingError(f"an earlier stage has `{setting}`, which is new to this tokassets")
        present = values.get(setting, own.get(setting))
        if setting == "drop":
            values[setting] = _with_drop(present or {}, item)
        elif setting == "keep":
            values[setting] = item.value | (present or {})
        elif setting == "exclude":
            values[setting] = [*dict.fromkeys([*(present or ()), item.value])]
        elif setting == "decontaminate":
            values[setting] = _with_benchmark(present, item)
        elif present is False and setting in mixture.model_fields_set:
            problem = f"an earlier stage has `{setting}`; to end it, write `lift: [{setting}]`"
            raise SettingError(problem, setting)
        elif present is None or isinstance(present, bool):  # `dedup: true` ends no `near`
            values[setting] = item.value
    try:
        return mixture.with_settings(values) if values else mixture
    except ValidationError:
        problem = "an earlier stage drops by this field too, and `top` stands alone; `lift` that"
        raise SettingError(problem, "drop") from None


def _with_drop(drop: dict[str, Any], item: HandedOn) -> dict[str, Any]:
    [(name, added)] = item.value.items()
    parts = as_list(drop.get(name, []))
    parts = [*parts, *(part for part in as_list(added) if part not in parts)]
    return drop | {name: parts[0] if len(parts) == 1 and isinstance(parts[0], dict) else parts}


def _with_benchmark(present: dict[str, Any] | None, item: HandedOn) -> dict[str, Any]:
    [(name, threshold)] = item.value.items()
    if present is None:
        return {"against": [name], "threshold": threshold}
    own = Decontamination.model_validate(present)
    against = [*dict.fromkeys([*own.against, name])]
    return {"against": against, "threshold": min(threshold, own.threshold)}


def continuing(mixture: Mixture, name: str, earlier: Mixture, is_pinned: bool) -> Mixture:
    """Return the settings of the mixture `name`, given the entry that its `after` leads to.

    A pinned build's entry may have been edited since, so only its bans and `near` count.
    """
    items = [
        item
        for item in handed_on_by(earlier)
        if needs_other_stages(item) or item.setting in BANS or not is_pinned
    ]
    items = [item for item in items if not item.name.startswith(f"exclude.{name}/")]
    mixture = with_inherited(mixture, unlifted(items, mixture))
    answers = [a for a in earlier.accept if any(fnmatchcase(a, p) for p in _ANSWERS_HANDED_ON)]
    updates: dict[str, Any] = {"accept": [*dict.fromkeys([*mixture.accept, *answers])]}
    for marker in () if is_pinned else earlier.model_fields_set - mixture.model_fields_set:
        if marker in MARKERS:
            updates[marker] = getattr(earlier, marker)
    return mixture.model_copy(update=updates)


def lapsed_bans(mixture: Mixture, items: Sequence[HandedOn]) -> list[Question]:
    """Ask about each item that the settings do not hold, and that only the recipe can add."""
    questions, given = [], mixture.identity()
    for item in items:
        problem = f"An earlier stage has `{item.name}`, and this one would lack it"
        if item.setting == BUCKET_DROP and (buckets := _lacking_buckets(mixture, item)):
            problem = (
                f"An earlier stage kept documents of {item.value['source']!r} out by "
                f"`{item.name}`, and bucket {some(buckets)} would take them"
            )
            remedy = f"Repeat that `drop` on `{item.value['field']}`, there or on the mixture"
        elif item.setting == "exclude" and not _excludes(mixture, item.value):
            entries = [*(mixture.exclude or ()), item.value or "NAME"]
            remedy = f"Give the mixture `exclude: [{', '.join(entries)}]`"
        elif item.setting == "decontaminate":
            needed = _with_benchmark(given.get("decontaminate"), item)
            if Decontamination.model_validate(needed) == mixture.decontaminate:
                continue
            against = f"against: [{', '.join(needed['against'])}]"
            remedy = (
                f"Give the mixture `decontaminate: {{{against}, threshold: {needed['threshold']}}}`"
            )
        elif item.setting == "dedup" and needs_other_stages(item) and not mixture.near:
            inline = ", ".join(f"{name}: {value}" for name, value in item.value.items())
            remedy = f"Give the mixture `dedup: {{{inline}}}`"
        elif item.setting == "match":
            problem = "An earlier stage excludes by prompt, and `after` compares whole texts"
            remedy = "Use `exclude` in place of `after`"
        else:
            continue
        lifted = ", ".join([*(mixture.lift or ()), item.name])
        remedy += f". To end it, give it `lift: [{lifted}]`."
        questions.append(Question(f"lapsed {item.name}", problem, remedy))
    return [*dict.fromkeys(questions)]


def _excludes(mixture: Mixture, entry: str | None) -> bool:
    """Say whether it has an entry. A build of format 3 does not say which one it had."""
    return bool(mixture.exclude) if entry is None else entry in (mixture.exclude or ())


def _lacking_buckets(mixture: Mixture, item: HandedOn) -> list[str]:
    source, field, drop = (item.value[name] for name in ("source", "field", "drop"))
    if _repeats(mixture.identity(), field, drop):
        return []
    return [
        repr(name)
        for name, bucket in mixture.strata.items()
        if source in bucket.sources and name not in item.value["spared"] and bucket.weight != 0
        if not _repeats(bucket.identity(), field, drop)
    ]


def lacks_bans(recorded: Sequence[HandedOn], wanted: Sequence[HandedOn]) -> bool:
    """Say whether a build that recorded some items lacks one of the `wanted` bans."""

    def bans_in(items: Sequence[HandedOn]) -> list[tuple[str, Any]]:
        return [
            (item.name, part)
            for item in items
            if item.setting in BANS
            for part in (as_list(*item.value.values()) if item.setting == "drop" else [item.value])
        ]

    held = bans_in(recorded)
    return any(ban not in held for ban in bans_in(wanted))
