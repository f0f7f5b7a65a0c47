"""Training on a packing with transformers' Trainer, in each process of a run."""

from dataclasses import fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments, set_seed

from tokassets.base.errors import DataError, RecipeError
from tokassets.models.batches import collate, evaluation_sets
from tokassets.models.child import advance, announce, rank_and_count
from tokassets.models.epochs import EpochSetter
from tokassets.models.model import Blocks, Checkpoints, TrainingData
from tokassets.models.pretrained import (
    context_length,
    cuts_alike,
    load_model,
    load_tokenizer,
    require_row,
    save,
)
from tokassets.models.settings import Train

_DEFAULTS = {
    "report_to": "none",
    "disable_tqdm": True,
    "logging_steps": 0.01,  # of the run
    "logging_first_step": True,
    "logging_nan_inf_filter": False,
    "prediction_loss_only": True,
    # The packing is shuffled already, and a stratified one keeps its ratios only in its own order.
    "train_sampling_strategy": "sequential",
}


@torch.no_grad()
def isolates_documents(model: Any) -> bool:
    """Say whether the model honours restarted positions. Recurrent and some older models do not."""
    rows = np.array([[1, 2, 3, 7, 8, 9], [4, 5, 6, 7, 8, 9]])
    batch = collate([{"input_ids": ids, "seq_lengths": np.array([3, 3])} for ids in rows])
    del batch["labels"]
    logits = model.eval()(**batch).logits
    return bool(torch.allclose(logits[0, 3:], logits[1, 3:], rtol=1e-4, atol=1e-5))


def train(
    parent: Path,
    tokenizer: Path,
    data: TrainingData,
    settings: Train,
    checkpoints: Checkpoints,
    resume: Path | None,
    output: Path,
) -> dict[str, Any]:
    """Train the model in `parent`, write it with the data's `tokenizer`, and describe the run."""
    blocks = data.open_split("train")
    held_out = {split: data.open_split(split) for split in data.validation_splits}
    keys = {s: "eval_loss" if [*held_out] == ["validation"] else f"eval_{s}_loss" for s in held_out}
    arguments = training_arguments(settings, checkpoints.local, bool(held_out), resume is not None)
    ours, theirs = load_tokenizer(parent), load_tokenizer(tokenizer)
    compare_tokenizers(ours, theirs, settings.data, data.may_cut_otherwise)
    warnings = []
    set_seed(arguments.seed)
    model = load_model(parent)
    require_row(model, theirs, data.max_id)
    check_fit(model, blocks, data, settings.data)
    batches_per_step = arguments.gradient_accumulation_steps * arguments.world_size
    blocks_per_step = arguments.train_batch_size * batches_per_step
    uses_cache = getattr(model.config, "use_cache", True)

    # Trainer's own collator would add an attention mask, and let packed documents see each other.
    trainer = Trainer(
        model=model,
        args=arguments,
        data_collator=collate,
        train_dataset=blocks,
        eval_dataset=evaluation_sets(held_out),
        callbacks=[
            EpochSetter(blocks.set_epoch),
            _Supervisor(checkpoints, blocks_per_step * data.seq_len),
        ],
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train(resume_from_checkpoint=str(resume) if resume else None)
    state = trainer.state
    if any(state.global_step not in dict(_curve(state, key)) for key in keys.values()):
        trainer.evaluate()
    if not all(parameter.isfinite().all() for parameter in model.parameters()):
        raise DataError("Training diverged: the weights are not finite. Lower `learning_rate`.")
    if trainer.is_world_process_zero():
        model.config.use_cache = uses_cache
        warnings += save(model, theirs, output)
    trainer.accelerator.wait_for_everyone()
    trainer.accelerator.state.destroy_process_group()
    return {
        "steps": state.global_step,
        "epochs": state.epoch,
        "blocks_per_step": blocks_per_step,
        "device": arguments.device.type,
        "loss": _curve(state, "loss"),
        "validation_loss": [],
        **{f"{split}_loss": _curve(state, key) for split, key in keys.items()},
        "warnings": warnings,
    }


def training_arguments(settings: Train, folder: Path, validates: bool, resumes: bool) -> Any:
    known: dict[str, Any] = {f.name: f.type for f in fields(TrainingArguments) if f.init}
    for name, value in settings.args.items():
        if name not in known:
            nearest = "".join(f" Did you mean `{n}`?" for n in get_close_matches(name, known, 1))
            raise RecipeError(f"`{name}` is not one of transformers' TrainingArguments.{nearest}")
        # TrainingArguments checks no types; a wrong one would fail deep inside the run.
        if known[name] in (bool, int, float) and not isinstance(value, int | known[name]):
            raise RecipeError(
                f"`{name}` is {value!r}, but transformers needs a value of type "
                f"{known[name].__name__}. Write it without quotes, like 2000, 1e-4 or true."
            )
    _, processes = rank_and_count()
    gpus = 0 if settings.args.get("use_cpu") else torch.cuda.device_count()
    if 0 < gpus < processes:
        raise RecipeError(f"`processes` is {processes}, but there are {gpus} GPUs. Lower it.")
    values = _DEFAULTS | {
        "use_cpu": not gpus,
        "dataloader_pin_memory": bool(gpus),
        "eval_on_start": validates,
        "per_device_eval_batch_size": settings.args.get("per_device_train_batch_size", 8),
        "save_total_limit": 2,
    }
    if processes > 1:
        values |= {"ddp_backend": "nccl" if gpus else "gloo", "ddp_find_unused_parameters": False}
    values |= settings.args | {"output_dir": str(folder), "remove_unused_columns": False}
    if not validates and (values["eval_on_start"] or values.get("eval_strategy", "no") != "no"):
        raise RecipeError(
            f"`args` asks for validation, but {settings.data!r} has no validation split. "
            "Give its mixture a `holdout`."
        )
    if resumes:
        values["eval_on_start"] = False
    if values["save_total_limit"] == 1:  # Trainer deletes the old before the new one is published
        values["save_total_limit"] = 2
    try:
        return TrainingArguments(**values)
    except (TypeError, ValueError) as error:
        raise RecipeError(f"transformers refuses the training `args`: {error}") from error


def compare_tokenizers(ours: Any, theirs: Any, data: str, may_cut_otherwise: bool) -> None:
    vocabulary, wanted = ours.get_vocab(), theirs.get_vocab()
    if vocabulary != wanted:
        token = min(vocabulary.items() ^ wanted.items(), key=lambda item: item[::-1])[0]
        raise RecipeError(
            f"The model's tokenizer is not the one that {data!r} was made with: {token!r} is "
            f"{vocabulary.get(token, 'absent')} in the model's and {wanted.get(token, 'absent')} "
            "in the data's. `remap` the model first, which gives new tokens their embeddings, or "
            "mix the data with the model's tokenizer."
        )
    if not (may_cut_otherwise or cuts_alike(ours, theirs)):
        raise RecipeError(
            f"{data!r} has the model's vocabulary, but its tokenizer cuts text differently. "
            "Mix the "
            "data with the model's tokenizer, or give the model `accept: [other_tokenizer]`."
        )


def check_fit(model: Any, blocks: Blocks, data: TrainingData, name: str) -> None:
    if not len(blocks):
        raise DataError(f"{name!r} has no blocks to train on. Lower `seq_len` or add data.")
    if data.seq_len > (context_length(model) or data.seq_len):
        raise RecipeError(
            f"{name!r} has blocks of {data.seq_len:,} tokens, but the model reads at most "
            f"{context_length(model):,}. Lower `seq_len`."
        )
    if data.needs_isolation and not isolates_documents(model):
        raise RecipeError(
            f"A {model.config.model_type} model lets the documents of a block see each other. "
            f"Pack {name!r} with `max_documents: 1`, or use `method: concat` for text."
        )


class _Supervisor(TrainerCallback):  # type: ignore[misc]
    def __init__(self, checkpoints: Checkpoints, tokens_per_step: int) -> None:
        self._checkpoints = checkpoints
        self._tokens_per_step, self._tokens_to_train = tokens_per_step, 0

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._tokens_to_train = (state.max_steps - state.global_step) * self._tokens_per_step
        advance(0, self._tokens_to_train, "tokens")

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.is_world_process_zero:
            advance(self._tokens_per_step, self._tokens_to_train, "tokens")

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if torch.distributed.is_initialized():
            torch.distributed.barrier()  # each process writes its own random state
        if state.is_world_process_zero:
            self._checkpoints.publish(state.global_step)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        for key in logs if state.is_world_process_zero else ():
            if key == "loss" or (key.startswith("eval_") and key.endswith("_loss")):
                split = key.removeprefix("eval_").removesuffix("loss").removesuffix("_")
                name = key if key == "loss" else f"{split or 'validation'} loss"
                step = f"step {state.global_step:,} of {state.max_steps:,}"
                announce(f"{step}: {name} {logs[key]:.3f}")


def _curve(state: Any, key: str) -> list[tuple[int, float]]:
    return [(entry["step"], entry[key]) for entry in state.log_history if key in entry]
