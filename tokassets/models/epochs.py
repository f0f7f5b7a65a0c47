"""Tells a data set which epoch a Trainer is in."""

from collections.abc import Callable
from typing import Any

from transformers import TrainerCallback


class EpochSetter(TrainerCallback):  # type: ignore[misc]
    """A callback that sets the data set's epoch.

    With several processes, Trainer never calls a data set's `set_epoch` itself.
    """

    def __init__(self, set_epoch: Callable[[int], None]) -> None:
        self._set_epoch = set_epoch

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # After a resume, `state.epoch` is the checkpoint's, such as 1.5 or exactly 2.
        self._set_epoch(int(state.epoch or 0))
