"""Reads a tokenizer from its one vocabulary file, with what the files beside it say."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokassets.base.errors import RecipeError
from tokassets.base.findings import Findings, Question
from tokassets.tokenizers.controls import added_tokens, set_markers
from tokassets.tokenizers.engines.admission import EngineError, guarded
from tokassets.tokenizers.frozen import SPECIALS, Tokenizer

SIDE_FILES = (
    "special_tokens_map.json",
    "tokenizer_config.json",
    "added_tokens.json",
    "chat_template.jinja",
)
_NAMED_TOKENS = tuple(f"{name}_token" for name in (*SPECIALS, "cls", "mask"))
# In the order in which transformers gives ids to those that have none.
_ORDER = tuple(f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass
class Published:
    backend: Any
    tokens: dict[str, str]  # such as eos_token
    templates: dict[str, str]
    auto: Any = None
    findings: Findings = field(default_factory=Findings)


def make_plain(backend: Any) -> None:
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = False


def is_tekken(file: Path) -> bool:
    return file.match("tekken*.json")


def is_native(file: Path) -> bool:
    """Say whether it is in Tekken's format or in SentencePiece's."""
    if file.suffix == ".json":
        return is_tekken(file)
    from tokassets.tokenizers.freezing.conversions import is_sentencepiece

    return is_sentencepiece(file)


def read_backend(file: Path) -> Any:
    """Read a `tokenizer.json` as written."""
    from tokenizers import Tokenizer as Backend

    try:
        backend = guarded(lambda: Backend.from_file(str(file)))
    except EngineError as error:
        raise RecipeError(
            f"{file} is not a tokenizer.json ({error}), a tekken.json or a SentencePiece model. "
            "Give one of those, its folder or a Hub id."
        ) from error
    make_plain(backend)
    return backend


def from_file(file: Path, settings: Tokenizer) -> Published:
    """Read a tokenizer from its file.

    Tokens that only the files beside it list are added, or else asked about.
    """
    if native := is_native(file):
        from tokassets.tokenizers.freezing.conversions import from_sentencepiece, from_tekken

        backend, tokens = from_tekken(file) if is_tekken(file) else from_sentencepiece(file)
    else:
        backend, tokens = read_backend(file), {}
    *configs, numbered, jinja = (file.with_name(name) for name in SIDE_FILES)
    config: dict[str, Any] = {}
    try:
        for side in filter(Path.is_file, configs):
            config |= json.loads(side.read_bytes())
        template = jinja.read_text("utf-8") if jinja.is_file() else config.get("chat_template")
        tokens |= {name: _content(config[name]) for name in _NAMED_TOKENS if config.get(name)}
        ids = json.loads(numbered.read_bytes()) if numbered.is_file() else {}
        listed = list(_listed_tokens(config, ids))
        published = Published(backend, tokens, by_name(template))
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise RecipeError(f"A file beside {file} is damaged ({error}). Restore it.") from error

    added, left_out = _add(backend, listed, is_allowed=native or settings.loader == "auto")
    if added and not native:
        published.findings.notes.append(
            f"{file.name} lacks {len(added):,} tokens that the files beside it list, such as "
            f"{added[0]!r}. They are added, as AutoTokenizer adds them."
        )
    if left_out := [token for token in left_out if token not in settings.add_tokens]:
        published.findings.questions.append(
            Question(
                "unlisted_tokens",
                f"The files beside {file.name} list {len(left_out):,} tokens that it lacks or "
                "numbers otherwise, which would be encoded as text",
                f"Give the tokenizer `add_tokens: {[*settings.add_tokens, *left_out]}`, or remove "
                "them from those files.",
            )
        )
    if native:
        bos, eos = (
            backend.token_to_id(tokens.get(name, "")) if config.get(f"add_{name}") else None
            for name in ("bos_token", "eos_token")
        )
        set_markers(backend, [] if bos is None else [bos], [] if eos is None else [eos])
    return published


def by_name(template: Any) -> dict[str, str]:
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}
    named = template if isinstance(template, dict) else {"default": template}
    return {name: named[name] for name in ("default", "tool_use") if named.get(name)}


def _content(token: Any) -> str:
    return str(token["content"] if isinstance(token, dict) else token)


def _listed_tokens(config: dict[str, Any], ids: dict[str, int]) -> Iterator[tuple[int | None, Any]]:
    """Yield each listed token with the id that is declared for it, if any, in the order of the
    ids.
    """
    from tokenizers import AddedToken

    def read(token: Any, **flags: bool) -> Any:
        given = {flag: token[flag] for flag in _FLAGS if isinstance(token, dict) and flag in token}
        return AddedToken(_content(token), **given | flags)

    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    specials = [config[name] for name in _ORDER if config.get(name)]
    specials += extra.values() if isinstance(extra, dict) else extra
    controls = set(map(_content, specials))
    numbered = config.get("added_tokens_decoder") or {id_: token for token, id_ in ids.items()}
    for id_ in sorted(numbered, key=int):
        is_control = _content(numbered[id_]) in controls
        yield int(id_), read(numbered[id_], special=True) if is_control else read(numbered[id_])
    for token in specials:
        yield None, read(token, special=True)


def _add(
    backend: Any, listed: list[tuple[int | None, Any]], is_allowed: bool
) -> tuple[list[str], list[str]]:
    """Add the tokens that are missing and would get their declared id.

    Return those, and the rest.
    """
    known = set(added_tokens(backend))
    size = backend.get_vocab_size(with_added_tokens=True)
    added, left_out = [], []
    for declared, token in listed:
        if token.content in known:
            continue
        known.add(token.content)
        present = backend.token_to_id(token.content)
        is_free = present is not None or backend.id_to_token(size) is None
        if is_allowed and is_free and declared in (None, size if present is None else present):
            backend.add_tokens([token])
            added.append(token.content)
            size += present is None
        else:
            left_out.append(token.content)
    return added, left_out
