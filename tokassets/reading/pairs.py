"""The columns in which trainers read preference pairs.

A pair's ids are prompt, chosen reply, prompt, rejected reply, and its mask tells them apart.
"""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tokassets.base.arrays import Integers, starts_of
from tokassets.reading.spans import ranges
from tokassets.tokenizers.encoder import CHOSEN, REJECTED, is_trained

Layout = Literal["dpo", "reward", "labels"]
Lists = tuple[NDArray[Any], Integers]  # values, and the bounds of each row among them

SIDES = ("chosen", "rejected")
_LABELLED = ("input_ids", "attention_mask", "labels")
LAYOUTS: dict[str, list[str]] = {
    "dpo": ["prompt_ids", "chosen_ids", "rejected_ids"],
    "reward": ["chosen_ids", "rejected_ids"],
    "labels": [f"{side}_{name}" for side in SIDES for name in _LABELLED],
}
# The columns that, end to end in each row, give a pair's ids again.
_IDS = {
    "dpo": ["prompt_ids", "chosen_ids", "prompt_ids", "rejected_ids"],
    "reward": LAYOUTS["reward"],
    "labels": [f"{side}_input_ids" for side in SIDES],
}


def layout_of(names: Sequence[str]) -> str | None:
    return next((layout for layout, columns in LAYOUTS.items() if columns == list(names)), None)


def laid_out(layout: str, pairs: Lists, mask: NDArray[np.uint8], ignored: int) -> dict[str, Lists]:
    """Return the columns of some pairs. `ignored` is the label of a token that is not trained."""
    ids, bounds = pairs
    starts, lengths = bounds[:-1], np.diff(bounds)
    chosen, rejected = (
        np.add.reduceat(mask & side > 0, starts, dtype=int) for side in (CHOSEN, REJECTED)
    )
    prompt = (lengths - chosen - rejected) // 2

    def cut(values: NDArray[Any], first: Integers, counts: Integers) -> Lists:
        return values[ranges(first, counts)], starts_of(counts)

    sides = [(starts, prompt + chosen), (starts + prompt + chosen, prompt + rejected)]
    if layout == "dpo":
        runs = [(starts, prompt), *((first + prompt, count - prompt) for first, count in sides)]
        columns = [cut(ids, *run) for run in runs]
    elif layout == "reward":
        columns = [cut(ids, *side) for side in sides]
    else:
        labels = np.where(is_trained(mask), ids.astype(np.int32), ignored)
        labelled = ids, np.ones(len(ids), np.int8), labels
        columns = [cut(values, *side) for side in sides for values in labelled]
    return dict(zip(LAYOUTS[layout], columns, strict=True))


def rejoined(layout: str, columns: dict[str, Lists]) -> Lists:
    """Return the ids of the pairs that `laid_out` made these columns of."""
    parts = [columns[name] for name in _IDS[layout]]
    counts = np.stack([np.diff(bounds) for _, bounds in parts], axis=1)
    starts = starts_of(counts.reshape(-1))
    ids = np.empty(starts[-1], parts[-1][0].dtype)
    for place, (values, _) in enumerate(parts):
        ids[ranges(starts[place : -1 : len(parts)], counts[:, place])] = values
    return ids, starts[:: len(parts)]
