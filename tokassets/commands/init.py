"""`tokassets init`."""

import json
import os
import re
import shlex
import sys
import tempfile
from pathlib import Path
from typing import Any

from tokassets import demo
from tokassets.base.errors import RecipeError, TokassetsError
from tokassets.base.printable import spelled
from tokassets.commands.terminal import warn
from tokassets.commands.trial import try_source
from tokassets.documents.kinds import kind_of
from tokassets.recipe.graph import Graph
from tokassets.recipe.recipe_file import DEFAULT_RECIPE, RECIPE_VARIABLE
from tokassets.sources.pieces import Row
from tokassets.sources.proposal import propose_sources, stated_tokenizer
from tokassets.sources.settings import Source
from tokassets.sources.shapes import Choice
from tokassets.store.files import Store
from tokassets.tokenizers.frozen import Frozen, Tokenizer
from tokassets.tokenizers.stage import freeze, request_for

_TEXT_TOKENIZER = "openai-community/gpt2"
_CHAT_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_HEAD = """\
# Paths are relative to this file. `tokassets plan` estimates a build; `tokassets build` runs it.
store: ./store  # a folder or any fsspec URL, such as s3://bucket/tokens
partitions: 1  # how many files the output is cut into; every core is used regardless

tokenizers:
  {name}: {tokenizer}

sources:
{sources}

mixtures:
  all:
    sources: [{names}]  # pooled; for weights, use `buckets`
    seed: 0
    # size: 1B  # by default, everything
    # holdout: 1M  # a validation split that shares no text with training
    # dedup: true
"""
_END_DOCUMENT = "    end_document: {}  # after each text: eos, sep, a token's text, an id or null\n"
_TEXT_TAIL = """
exports:
  train: {from: all, format: megatron}  # or huggingface, or jsonl
"""
_CHAT_TAIL = """
packings:
  blocks: {from: all, seq_len: 4096, method: whole}  # longer documents are dropped and counted

exports:
  train: {from: blocks, format: huggingface}  # with labels; Megatron reads no loss mask
"""


_PAIR_TAIL = """\
    # max_tokens: 1024  # leaves out, and counts, a pair whose prompt and longer reply exceed it

exports:
  train: {from: all, format: huggingface, layout: dpo}  # or reward, or labels
"""


def write_recipe(
    paths: list[str], tokenizer: str | None, choice: Choice, is_demo: bool, to: Path | None
) -> None:
    file = Path(to or os.environ.get(RECIPE_VARIABLE) or DEFAULT_RECIPE).absolute()
    file = file / DEFAULT_RECIPE if file.is_dir() else file
    if is_demo == bool(paths) or (is_demo and (tokenizer or choice != Choice())):
        raise RecipeError("Give files to tokenize, as in `tokassets init data/`, or --demo alone.")
    text = demo.recipe_text() if is_demo else _propose(paths, tokenizer, choice, file.parent)
    if file.exists() and file.read_bytes() != text.encode():
        raise RecipeError(f"{file} exists, and is left as it is. Name another with --recipe.")
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(text.encode())
    graph = Graph(file)
    word = shlex.quote(str(file))
    is_default = file == Path(DEFAULT_RECIPE).absolute()
    option, variable = ("", "") if is_default else (f" -r {word}", f"{RECIPE_VARIABLE}={word} ")
    print(spelled(f"Wrote {file}. Build it with either of:"), end="\n\n")
    for command in (f"tokassets build{option}", variable + graph.materialize_command()):
        print(f"  {spelled(command)}")


def _flow(value: Any) -> str:
    """Return one line of YAML."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_flow, value)) + "]"
    if isinstance(value, str) and re.fullmatch(r"(?!(?i:null)$)[A-Za-z][\w./-]*", value):
        return value
    return json.dumps(value, ensure_ascii=False).replace("${", "$${")


def _propose(paths: list[str], tokenizer: str | None, choice: Choice, folder: Path) -> str:
    warnings: list[str] = []
    sources = propose_sources(paths, folder, choice, warnings)
    for warning in warnings:
        warn(warning)
    kinds = [kind_of(name, Source.model_validate(settings)) for name, settings in sources.items()]
    pairs = [kind.name for kind in kinds if kind.is_pair]
    if 0 < len(pairs) < len(kinds):
        raise RecipeError(
            f"{pairs[0]!r} has preference pairs and other files do not, and no trainer reads both. "
            "Give the pairs alone, with a --recipe of their own."
        )
    imports = [kind.name for kind in kinds if kind.source.tokenizer]
    if imports and tokenizer is None:
        tokenizer, *others = {stated_tokenizer(name, sources[name], folder) for name in imports}
        if others or tokenizer is None:
            raise RecipeError(
                f"{imports[0]!r} is already tokenized, and does not say by which tokenizer. Name "
                "the one that made it with --tokenizer."
            )
        print(f"Using the tokenizer {tokenizer}, which the files name.", file=sys.stderr)
    if tokenizer is None:
        has_chats = any(kind.source.chat or kind.is_pair for kind in kinds)
        tokenizer = _CHAT_TOKENIZER if has_chats else _TEXT_TOKENIZER
        print(f"Using the tokenizer {tokenizer}; choose another with --tokenizer.", file=sys.stderr)
    takes_markers = any(kind.takes_markers for kind in kinds)
    name = re.sub(r"[^a-z0-9]+", "_", Path(tokenizer).name.lower().removesuffix(".json"))
    name = name.lstrip("0123456789_").rstrip("_") or "main"
    sources |= {source: sources[source] | {"tokenizer": name} for source in imports}
    marker = _try(sources, tokenizer, takes_markers, folder)
    if os.path.exists(tokenizer) and not os.path.isabs(tokenizer):
        tokenizer = os.path.relpath(tokenizer, folder)
    head = _HEAD.format(
        name=name,
        tokenizer=_flow(tokenizer),
        sources="\n".join(f"  {name}: {_flow(settings)}" for name, settings in sources.items()),
        names=", ".join(map(_flow, sources)),
    )
    tail = _CHAT_TAIL if any(kind.has_mask for kind in kinds) else _TEXT_TAIL
    return (
        head
        + _END_DOCUMENT.format(marker or "null") * takes_markers
        + (_PAIR_TAIL if pairs else tail)
    )


def _try(sources: dict[str, Row], tokenizer: str, takes_markers: bool, folder: Path) -> str | None:
    """Print each source's first document. Return an end marker that the tokenizer has."""
    with tempfile.TemporaryDirectory() as scratch:
        store = Store(scratch)
        try:
            manifest, _ = freeze(request_for(Tokenizer(path=tokenizer), Path.cwd()), store)
        except TokassetsError as error:
            warn(f"{error} The recipe names it all the same, and is untried.")
            return "eos"
        frozen = Frozen.of(store, manifest)
        marker = next((name for name in ("eos", "sep") if frozen.specials[name] is not None), None)
        if marker is None and takes_markers:
            warn("The tokenizer names no EOS, so nothing will part documents. Set `end_document`.")
        for name, settings in sources.items():
            print(try_source(name, settings, folder, tokenizer, frozen, marker), end="\n\n")
    return marker
