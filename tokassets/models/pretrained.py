"""Loading and saving the folders that `from_pretrained` reads."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tokassets.base.errors import DataError

# Text on which tokenizers with one vocabulary still tend to differ.
_PROBE = "a  12 b, I'LL 1234567.\n\n\tcafe\u0301 你好 x_y"


def load_model(folder: Path | str, dtype: torch.dtype | str = torch.float32) -> Any:
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, trust_remote_code=False)


def load_tokenizer(folder: Path | str) -> Any:
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def context_length(model: Any) -> int | None:
    """Return the most positions that the model reads, if it has such a limit."""
    length: int | None = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return length


def require_row(model: Any, tokenizer: Any, id_: int) -> None:
    """Refuse an id that has no embedding.

    Some published tokenizers have ids beyond the embeddings, which is harmless until used.
    """
    if id_ >= (rows := len(model.get_input_embeddings().weight)):
        raise DataError(
            f"The data has {tokenizer.convert_ids_to_tokens(id_)!r}, which is id {id_:,}, and the "
            f"model has only {rows:,} embeddings. Save the model with the tokenizer that it was "
            "trained with, and `remap` it to this one."
        )


def cuts_alike(first: Any, second: Any) -> bool:
    """Say whether two tokenizers give the same ids for a text that often tells them apart."""
    ids = [tokenizer.encode(_PROBE, add_special_tokens=False) for tokenizer in (first, second)]
    return bool(ids[0] == ids[1])


def save(model: Any, tokenizer: Any, folder: Path) -> list[str]:
    """Write both, and return warnings."""
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    # For some model types AutoTokenizer ignores the saved class, and with it the pre-tokenizer.
    if cuts_alike(load_tokenizer(folder), tokenizer):
        return []
    return [
        f"Beside a {model.config.model_type} model, AutoTokenizer cuts text differently from the "
        "tokenizer that was saved. Load it with PreTrainedTokenizerFast."
    ]


def adopt(path: str, revision: str | None, output: Path) -> dict[str, Any]:
    """Copy a causal language model and its tokenizer from the Hub or a folder; describe it."""
    options = {"revision": revision, "trust_remote_code": False}
    try:
        model, loading = AutoModelForCausalLM.from_pretrained(
            path, dtype="auto", output_loading_info=True, **options
        )
        tokenizer = AutoTokenizer.from_pretrained(path, **options)
    except (OSError, ValueError) as error:
        raise DataError(
            f"Cannot load {path} as a causal language model: {str(error).splitlines()[0]} "
            "Give a Hub id, or a folder that `save_pretrained` wrote, with the tokenizer in it."
        ) from error
    if missing := sorted(loading["missing_keys"]):
        raise DataError(
            f"{path} has no weights for {missing[0]} and {len(missing) - 1} more, which would be "
            "random. Give a model that was trained as a causal language model."
        )
    # With no tokenizer files, AutoTokenizer returns one that holds only special tokens.
    if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise DataError(f"{path} has no usable tokenizer. Save its `tokenizer.json` beside it.")
    # Published generation settings often contradict each other, which only saving refuses.
    try:
        model.generation_config.validate(strict=True)
    except ValueError:
        model.generation_config.do_sample = True
    return {
        "model_type": model.config.model_type,
        "parameters": model.num_parameters(),
        "warnings": save(model, tokenizer, output),
    }
