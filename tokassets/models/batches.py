"""Rows in a trainer: as batches, and as the arguments of a Trainer.

`dg` imports every public name, so torch, datasets and transformers are imported on use.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tokassets.base.errors import require_extra
from tokassets.reading.dataset import Dataset, validation_splits
from tokassets.reading.stream import IGNORED_LABEL


def collate(rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Make tensors of rows of `open_dataset` or an export: `input_ids`, `position_ids`, `labels`.

    Positions restart at each document of a block. Padding, on the right, is one more document,
    and untrained. Pairs give all their chosen sides and then all their rejected ones.

    It adds `use_cache=False` and no `attention_mask`, on purpose: transformers separates documents
    by their positions only when it is given no mask and no cache.
    """
    import torch

    if "input_ids" not in rows[0]:
        rows = [_side(row, side) for side in ("chosen", "rejected") for row in rows]
    shape = len(rows), max(len(row["input_ids"]) for row in rows)
    ids, positions = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
    labels = np.full(shape, IGNORED_LABEL, np.int64)
    for place, row in enumerate(rows):
        length = len(row["input_ids"])
        ids[place, :length] = row["input_ids"]
        labels[place, :length] = row.get("labels", row["input_ids"])
        lengths = [*row.get("seq_lengths", [length]), shape[1] - length]
        positions[place] = np.concatenate([np.arange(int(count)) for count in lengths])
        if "position_ids" in row:
            positions[place, :length] = row["position_ids"]
    labels[positions == 0] = IGNORED_LABEL  # or the end of one document would predict the next
    batch = {"input_ids": ids, "position_ids": positions, "labels": labels}
    return {name: torch.from_numpy(values) for name, values in batch.items()} | {"use_cache": False}


def _side(row: Mapping[str, Any], side: str) -> dict[str, Any]:
    """Return one side of a pair in any layout, with its prompt."""
    if f"{side}_labels" in row:
        return {"input_ids": row[f"{side}_input_ids"], "labels": row[f"{side}_labels"]}
    if f"{side}_ids" not in row:
        raise ValueError(
            f"A row with {', '.join(row) or 'no columns'} has no ids to collate. Give rows of "
            "`open_dataset` or of an export of tokens, and a Trainer `remove_unused_columns=False`."
        )
    prompt, reply = row.get("prompt_ids", []), row[f"{side}_ids"]
    return {"input_ids": [*prompt, *reply], "labels": [*[IGNORED_LABEL] * len(prompt), *reply]}


def trainer_data(dataset: Dataset) -> dict[str, Any]:
    """Return `train_dataset`, `eval_dataset` and `callbacks` for TRL's SFTTrainer or a plain
    Trainer.

    Each epoch is packed anew, on any number of processes and after a resume. `eval_dataset` has
    the validation splits of the same build.
    """
    require_extra("models", "`trainer_data`")
    from tokassets.models.epochs import EpochSetter

    held_out = {name: _view(dataset.with_split(name)) for name in validation_splits(dataset.splits)}
    return {
        "train_dataset": _view(dataset),
        "eval_dataset": evaluation_sets(held_out),
        "callbacks": [EpochSetter(dataset.set_epoch)],
    }


def evaluation_sets(splits: Mapping[str, Any]) -> Any:
    """Return the sets for which Trainer reports `eval_NAME_loss`; for `validation` alone,
    `eval_loss`.
    """
    return splits["validation"] if [*splits] == ["validation"] else dict(splits) or None


def _view(dataset: Dataset) -> Any:
    """Return a `datasets.Dataset`, as TRL demands, that holds only row numbers.

    Their column is called `input_ids` so that Trainer does not remove it as unused.
    """
    import datasets

    numbers = datasets.Dataset.from_dict({"input_ids": np.arange(len(dataset))})
    return numbers.with_transform(_RowReader(dataset))


@dataclass(frozen=True)
class _RowReader:
    dataset: Dataset

    def __call__(self, numbers: Mapping[str, list[int]]) -> dict[str, list[list[int]]]:
        rows = [self.dataset[number] for number in numbers["input_ids"]]
        return {name: [row[name].tolist() for row in rows] for name in (rows[0] if rows else ())}

    def __deepcopy__(self, memo: Any) -> Self:
        """Return itself.

        `datasets` copies a transform at every step, and a copy would stay in its epoch.
        """
        return self
