"""The rules that every row of an export keeps, by which `verify` judges the files alone."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokassets.base.arrays import starts_of
from tokassets.mixtures.manifest import ResolvedMixture
from tokassets.packings.settings import ResolvedPacking
from tokassets.reading.pairs import LAYOUTS, SIDES
from tokassets.reading.stream import IGNORED_LABEL, Column, Columns, ids_in

Faults = dict[str, Any]  # for each rule, which rows break it


def wrong_rows(
    window: Columns, mixture: ResolvedMixture, packing: ResolvedPacking | None, max_id: int
) -> Faults:
    if "input_ids" not in window or len({len(column.bounds) for column in window.values()}) > 1:
        raise ValueError("its columns are not those of an export")
    ids, bounds = window["input_ids"].values, window["input_ids"].bounds
    lengths = np.diff(bounds)
    if not lengths.all():
        return {"is empty": lengths == 0}
    wrong = wrong_tokens(window["input_ids"], max_id)
    is_framed = not (mixture.has_chats or mixture.has_remainders)
    begin, end = (mixture.begin, mixture.end) if is_framed else (None, None)
    if packing is not None:
        is_short = (lengths < packing.seq_len) & (packing.method != "whole")
        wrong["is not of the block's length"] = is_short | (lengths > packing.seq_len)
        is_own = packing.method == "single" and mixture.begin is not None
        begin, end = begin if is_own else packing.begin_block, None
    if begin is not None:
        wrong["is missing its begin marker"] = ids[bounds[:-1]] != begin
    if end is not None:
        wrong["is missing its end marker"] = ids[bounds[1:] - 1] != end
    if labels := window.get("labels"):
        wrong |= _wrong_labels(window["input_ids"], labels)
    if sequences := window.get("seq_lengths"):
        sums = np.diff(starts_of(sequences.values)[sequences.bounds])
        wrong["has seq_lengths that do not sum to its length"] = sums != lengths
    return wrong


def wrong_pairs(window: Columns, layout: str, max_id: int) -> Faults:
    if [*window] != LAYOUTS[layout] or len({len(column.bounds) for column in window.values()}) > 1:
        raise ValueError(f"its columns are not those of the layout {layout}")
    sides = [window.get(f"{side}_ids") or window[f"{side}_input_ids"] for side in SIDES]
    if (is_empty := np.minimum(*(np.diff(side.bounds) for side in sides)) == 0).any():
        return {"has an empty side": is_empty}
    wrong = wrong_tokens(ids_in(window), max_id)
    wrong["has equal sides"] = _are_equal(*map(_rows, sides))
    prompts = []
    for side, ids in zip(SIDES, sides, strict=True) if layout == "labels" else ():
        labels, attended = window[f"{side}_labels"], window[f"{side}_attention_mask"]
        is_whole = _are_equal(_rows(attended), _rows(Column(np.ones(len(ids.values)), ids.bounds)))
        faults = _wrong_labels(ids, labels) | {"has a mask that is not all ones": ~is_whole}
        if any(rows.any() for rows in faults.values()):
            return wrong | faults
        rows = zip(_rows(ids), _rows(labels), strict=True)
        prompts.append([row[: (row_labels != IGNORED_LABEL).argmax()] for row, row_labels in rows])
    return wrong | ({"has two prompts": ~_are_equal(*prompts)} if prompts else {})


def wrong_tokens(ids: Column, max_id: int) -> Faults:
    is_foreign = (ids.values < 0) | (ids.values > max_id)
    return {"has an id out of range": np.logical_or.reduceat(is_foreign, ids.bounds[:-1])}


def _wrong_labels(ids: Column, labels: Column) -> Faults:
    if not np.array_equal(labels.bounds, ids.bounds):
        return {"has labels of another length": np.diff(labels.bounds) != np.diff(ids.bounds)}
    differs = (labels.values != ids.values) & (labels.values != IGNORED_LABEL)
    return {"has a label that is not its id": np.logical_or.reduceat(differs, ids.bounds[:-1])}


def _rows(column: Column) -> list[NDArray[Any]]:
    return np.split(column.values, column.bounds[1:-1])


def _are_equal(first: list[NDArray[Any]], second: list[NDArray[Any]]) -> NDArray[np.bool_]:
    return np.array([*map(np.array_equal, first, second)])
