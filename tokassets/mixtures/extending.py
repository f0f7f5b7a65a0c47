"""`extends`: an entry of a mixture that is another one with some changes.

It works on the recipe as it was read, so that the result is validated as any entry is.
"""

from itertools import pairwise
from typing import Any

from tokassets.base.settings import SettingError, as_list, no_such
from tokassets.sources.conditions import number_of

# With another value of one of these, a mixture cannot take over a validation.
_DECIDE_TOKENS = ("tokenizer", "begin_document", "end_document")


def with_extensions(entries: dict[str, Any]) -> dict[str, Any]:
    """Return the section `mixtures` with each `extends` filled in."""
    done: dict[str, Any] = {}
    for name in entries:
        chain = [name]
        while chain[-1] not in done and (base := _base_of(entries, chain[-1])) is not None:
            if base in chain:
                raise SettingError(f"needs itself ({' -> '.join([*chain, base])})", name, "extends")
            chain.append(base)
        done.setdefault(chain[-1], entries[chain[-1]])
        for own, base in reversed([*pairwise(chain)]):
            done[own] = _extended(done[base], base, entries[own], own)
    return {name: _weighable(done[name]) for name in entries}


def _base_of(entries: dict[str, Any], name: str) -> str | None:
    base = entries[name].get("extends") if isinstance(entries[name], dict) else None
    if not isinstance(base, str):
        return None
    if not isinstance(entries.get(base), dict):
        raise SettingError(no_such("mixture", base, entries), name, "extends")
    return str(base)


def _extended(
    base: dict[str, Any], name: str, own: dict[str, Any], own_name: str
) -> dict[str, Any]:
    base = dict(base)
    for given, other in (("buckets", "sources"), ("sources", "buckets")):
        if own.get(given):
            base.pop(other, None)
    if "after" in own:
        base.pop("lift", None)
    merged = _merged(base, own)
    if base.get("weights") and _only_leave_out(own.get("weights")):
        merged["weights"] = _with_zeros(base["weights"], name, own["weights"], own_name)
    if isinstance(own.get("buckets"), dict) and isinstance(base.get("buckets"), dict):
        is_weighed = any(isinstance(b, dict) and "weight" in b for b in own["buckets"].values())
        if is_weighed and base.get("weights") and "weights" not in own:
            problem = f"{name!r} has `weights`, which would undo these; give `weights` instead"
            raise SettingError(problem, own_name, "buckets")
        buckets = base["buckets"] | own["buckets"]
        merged["buckets"] = {
            label: _merged_bucket(base["buckets"].get(label), own["buckets"].get(label, {}))
            for label in buckets
            if buckets[label] is not None
        }
    has_own_split = str(base.get("holdout") or 0) != "0" and not base.get("after")
    is_alike = all(merged.get(key, ...) == base.get(key, ...) for key in _DECIDE_TOKENS)
    if has_own_split and is_alike and "holdout" not in own and not merged.get("after"):
        merged["holdout"] = name
    return merged


def _only_leave_out(weights: Any) -> bool:
    return isinstance(weights, dict) and all(map(_is_zero, weights.values()))


def _is_zero(weight: Any) -> bool:
    return _only_leave_out(weight) or number_of(str(weight)) == 0


def _with_zeros(base: Any, name: str, zeros: dict[str, Any], own_name: str) -> dict[str, Any]:
    """Return the base's weights, without the buckets that `zeros` leave out."""
    if not isinstance(base, dict) or [*base] == ["file"]:
        raise SettingError(
            f"these would undo the weights that {name!r} takes from elsewhere. Copy those here, "
            "and put 0 for what is left out",
            own_name,
            "weights",
        )
    return {key: base[key] for key in base if str(key).partition("/")[0] not in zeros} | zeros


def _merged_bucket(base: Any, own: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(own, dict)):
        return own or base
    pairs = (("weight", "passes"), ("passes", "weight"), ("alpha", "weights"), ("weights", "alpha"))
    replaced = [other for given, other in pairs if given in own]
    return _merged({key: base[key] for key in base if key not in replaced}, own)


def _merged(base: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of both. A ban adds to the base's, and null removes a setting."""
    merged = base | own
    for key, value in own.items():
        if value is None and key not in _DECIDE_TOKENS:
            del merged[key]
        elif base.get(key) is None:
            continue
        elif key in ("keep", "drop") and isinstance(base[key], dict) and isinstance(value, dict):
            conditions = base[key] | value
            for field in base[key].keys() & value.keys() if key == "drop" else ():
                if value[field] is not None:
                    conditions[field] = _either(base[key][field], value[field])
            merged[key] = {field: one for field, one in conditions.items() if one is not None}
        elif key in ("exclude", "accept"):
            merged[key] = _united(base[key], value)
        elif key == "decontaminate":
            first, second = (
                v if isinstance(v, dict) else {"against": v} for v in (base[key], value)
            )
            against = _united(first.get("against", []), second.get("against", []))
            merged[key] = first | second | {"against": against}
    return merged


def _united(first: Any, second: Any) -> list[Any]:
    return [*as_list(first), *(item for item in as_list(second) if item not in as_list(first))]


def _either(base: Any, own: Any) -> Any:
    """Return a condition that drops what either does, but that new bounds replace the old."""

    def are_bounds(part: Any) -> bool:
        return isinstance(part, dict) and "file" not in part

    parts = as_list(base)
    if any(map(are_bounds, as_list(own))):
        parts = [part for part in parts if not are_bounds(part)]
    return _united(parts, own) if parts else own


def _weighable(entry: Any) -> Any:
    """Give a stand-in weight to each bucket that will get one from `weights`."""
    if not (isinstance(entry, dict) and entry.get("weights")):
        return entry
    if not isinstance(buckets := entry.get("buckets"), dict):
        return entry
    return entry | {
        "buckets": {
            name: {"weight": 1} | one if isinstance(one, dict) and "passes" not in one else one
            for name, one in buckets.items()
        }
    }
