"""One run of a sweep: a small model trained for an epoch, of which only its losses are kept."""

import math
import tempfile
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM, PrinterCallback, Trainer, set_seed

from tokassets.models.batches import collate
from tokassets.models.epochs import EpochSetter
from tokassets.models.model import TrainingData
from tokassets.models.pretrained import load_model, load_tokenizer, require_row
from tokassets.models.settings import Train
from tokassets.models.train import check_fit, compare_tokenizers, training_arguments

_DEFAULTS = {"num_train_epochs": 1}
_FIXED = {"save_strategy": "no", "eval_strategy": "no", "eval_on_start": False}


def validation_losses(
    parent: Path,
    tokenizer: Path,
    data: TrainingData,
    args: dict[str, Any],
    name: str,
    seed: int,
    is_untrained: bool,
) -> tuple[dict[str, float | None], int, str]:
    """Train, and return the loss of each validation split, the steps and the kind of device."""
    blocks, theirs = data.open_split("train"), load_tokenizer(tokenizer)
    compare_tokenizers(load_tokenizer(parent), theirs, name, data.may_cut_otherwise)
    with tempfile.TemporaryDirectory(prefix="tokassets-") as folder:
        settings = Train(data=name, args=_DEFAULTS | args | _FIXED)
        arguments = training_arguments(settings, Path(folder), validates=True, resumes=False)
        arguments.seed += seed
        set_seed(arguments.seed)
        model = load_model(parent)
        if is_untrained and seed:
            model = AutoModelForCausalLM.from_config(model.config)
        require_row(model, theirs, data.max_id)
        check_fit(model, blocks, data, name)
        trainer = Trainer(
            model=model,
            args=arguments,
            data_collator=collate,
            train_dataset=blocks,
            callbacks=[EpochSetter(blocks.set_epoch)],
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
        losses = {
            split: trainer.evaluate(data.open_split(split))["eval_loss"]
            for split in data.validation_splits
        }
    finite = {split: loss if math.isfinite(loss) else None for split, loss in losses.items()}
    return finite, trainer.state.global_step, arguments.device.type
