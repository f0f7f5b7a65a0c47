"""A model with seeded random weights, from the settings of a transformers config."""

import inspect
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import AutoConfig, AutoModelForCausalLM, set_seed
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tokassets.base.errors import RecipeError
from tokassets.models.pretrained import load_tokenizer, save

_MOST_LAYERS = 1000


def create(settings: dict[str, Any], tokenizer: Path, seed: int, output: Path) -> dict[str, Any]:
    """Write the model with that tokenizer, and describe it."""
    loaded = load_tokenizer(tokenizer)
    config = _config(settings, loaded)
    try:
        with torch.device("meta"):
            parameters = AutoModelForCausalLM.from_config(config).num_parameters()
        if 4 * parameters > psutil.virtual_memory().total / 2:
            raise RecipeError(
                f"`config` gives {parameters:,} parameters, more than this machine can train. What "
                f"it leaves out is as in a full {config.model_type}: give `hidden_size`, "
                "`intermediate_size` and `num_hidden_layers`."
            )
        set_seed(seed)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        with torch.no_grad():
            model.eval()(input_ids=torch.zeros((1, 2), dtype=torch.int64))
    except (ArithmeticError, AssertionError, RuntimeError, TypeError, ValueError) as error:
        raise RecipeError(f"`config` gives no model that runs: {error}") from error
    return {
        "model_type": config.model_type,
        "parameters": parameters,
        "warnings": save(model, loaded, output),
    }


def _config(settings: dict[str, Any], tokenizer: Any) -> Any:
    settings = dict(settings)
    if (kind := settings.pop("model_type")) not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        nearest = _nearest(str(kind), [*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES])
        raise RecipeError(f"{kind!r} is no causal language model of transformers.{nearest}")
    usual = AutoConfig.for_model(kind)
    known = {*usual.to_dict(), *usual.attribute_map, *inspect.signature(type(usual)).parameters}
    if hasattr(usual, "rope_parameters"):
        known |= {"rope_theta", "rope_scaling"}
    # A config keeps any name, so a misspelt size would leave the full model's in its place.
    if unknown := [name for name in settings if name not in known]:
        nearest = _nearest(unknown[0], sorted(known))
        raise RecipeError(f"`{unknown[0]}` is no setting of a {kind} config.{nearest}")
    rows = max(tokenizer.get_vocab().values()) + 1
    ours = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos")}
    # Tokenizers often pad with EOS, and the embedding of a model's padding is never trained.
    ours |= {"vocab_size": rows, "pad_token_id": None}
    try:
        config = AutoConfig.for_model(kind, **ours | settings)
    except Exception as error:  # its validators raise the Hub client's own classes
        raise RecipeError(f"transformers refuses the `config`: {error}") from error
    if config.vocab_size < rows:
        raise RecipeError(f"`vocab_size` is below the tokenizer's {rows:,}. Remove it.")
    if getattr(config, "num_hidden_layers", 0) > _MOST_LAYERS:
        raise RecipeError(f"`config` has over {_MOST_LAYERS:,} layers. Give fewer.")
    return config


def _nearest(name: str, known: list[str]) -> str:
    return "".join(f" Did you mean `{near}`?" for near in get_close_matches(name, known, 1))
