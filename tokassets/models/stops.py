"""The tokens at which a trained model stops generating, kept in its `generation_config.json`."""

from pathlib import Path

import orjson

from tokassets.base.settings import as_list
from tokassets.store.files import Store
from tokassets.tokenizers.engines.admission import REFERENCE
from tokassets.tokenizers.frozen import Frozen, TokenizerManifest, vocabulary

_CONFIG = "generation_config.json"


def stop_tokens(frozen: Frozen, has_chats: bool) -> list[str]:
    """Return the text of the tokenizer's EOS and, for chats, of each token that ends a reply."""
    eos = frozen.specials.get("eos")
    tokens = [] if eos is None else [vocabulary(frozen).id_to_token(eos)]
    if has_chats and frozen.has_chat_template:
        from tokassets.tokenizers.chat.encoder import chat_encoder  # text needs no Jinja

        tokens += chat_encoder(frozen, REFERENCE, "assistant").stops
    return tokens


def ids_in(store: Store, tokenizer: str | None, tokens: list[str]) -> list[int]:
    """Return the ids of those of `tokens` that the tokenizer in that folder has."""
    if not (tokenizer and tokens):
        return []
    known = vocabulary(Frozen.of(store, TokenizerManifest.load(store, tokenizer)))
    return [id_ for id_ in map(known.token_to_id, tokens) if id_ is not None]


def add_stops(model: Path, stops: list[int]) -> None:
    """Make the model in a local folder stop at these ids too."""
    file = model / _CONFIG
    config = orjson.loads(file.read_bytes()) if file.exists() else {}
    present = [id_ for id_ in as_list(config.get("eos_token_id")) if id_ is not None]
    if set(stops) <= set(present):
        return
    config["eos_token_id"] = [*dict.fromkeys([*stops, *present])]
    config.pop("_from_model_config", None)  # or loading would derive it from `config.json` again
    file.write_bytes(orjson.dumps(config, option=orjson.OPT_INDENT_2))
