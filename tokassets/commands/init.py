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
from tokassets.base.findings import listed_questions
from tokassets.base.printable import spelled
from tokassets.commands.plan.estimate import sampled_questions
from tokassets.commands.terminal import warn
from tokassets.commands.trial import Trial, try_source
from tokassets.compute.pool import InlinePool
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
_BEGIN_DOCUMENT = "    begin_document: bos  # as the tokenizer puts it before a prompt; or null\n"
_LEAST_SEQ_LEN = 4096
_CHAT_TAIL = """
packings:
  blocks:
    from: all
    seq_len: {seq_len}  # holds each of the first rows
    method: whole
    overlong: {overlong}  # a longer chat is left out, and counted; or truncate

exports:
  train: {{from: blocks, format: huggingface}}  # with labels; Megatron reads no loss mask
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
    if not is_demo:
        _print_questions(file)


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
    sources = propose_sources(paths, folder, choice)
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
    name = re.sub(r"[^a-z0-9]+", "_", Path(tokenizer).name.lower().removesuffix(".json"))
    name = name.lstrip("0123456789_").rstrip("_") or "main"
    sources |= {source: sources[source] | {"tokenizer": name} for source in imports}
    marker, adds_bos, trials = _try(sources, tokenizer, folder)
    sources |= {source: sources[source] | trial.answers for source, trial in trials.items()}
    kinds = [kind_of(source, Source.model_validate(sources[source])) for source in sources]
    if os.path.exists(tokenizer) and not os.path.isabs(tokenizer):
        tokenizer = os.path.relpath(tokenizer, folder)
    head = _HEAD.format(
        name=name,
        tokenizer=_flow(tokenizer),
        sources="\n".join(f"  {name}: {_flow(settings)}" for name, settings in sources.items()),
        names=", ".join(map(_flow, sources)),
    )
    if any(kind.takes_markers for kind in kinds):
        is_begun = adds_bos or any(trial.has_both_markers for trial in trials.values())
        head += (_BEGIN_DOCUMENT if is_begun else "") + _END_DOCUMENT.format(marker or "null")
    if pairs:
        return head + _PAIR_TAIL
    if not any(kind.has_mask for kind in kinds):
        return head + _TEXT_TAIL
    longest = max((trial.longest + 2 for trial in trials.values()), default=0)  # with markers
    seq_len = max(_LEAST_SEQ_LEN, 1 << (longest - 1).bit_length())
    overlong = "drop" if all(kind.has_mask for kind in kinds) else "split"
    return head + _CHAT_TAIL.format(seq_len=seq_len, overlong=overlong)


def _try(
    sources: dict[str, Row], tokenizer: str, folder: Path
) -> tuple[str | None, bool, dict[str, Trial]]:
    """Print each source's first document.

    Return an end marker that the tokenizer has, whether it adds BOS, and each source's trial.
    """
    with tempfile.TemporaryDirectory() as scratch:
        store = Store(scratch)
        try:
            manifest, _ = freeze(request_for(Tokenizer(path=tokenizer), Path.cwd()), store)
        except TokassetsError as error:
            warn(f"{error} The recipe names it all the same, and is untried.")
            return "eos", False, {}
        frozen = Frozen.of(store, manifest)
        marker = next((name for name in ("eos", "sep") if frozen.specials[name] is not None), None)
        kinds = (kind_of(name, Source.model_validate(one)) for name, one in sources.items())
        if marker is None and any(kind.takes_markers for kind in kinds):
            warn("The tokenizer names no EOS, so nothing will part documents. Set `end_document`.")
        trials = {}
        for name, settings in sources.items():
            trials[name] = try_source(name, settings, folder, tokenizer, frozen, marker)
            print(trials[name].report, end="\n\n")
    return marker, frozen.adds_bos, trials


def _print_questions(file: Path) -> None:
    """Print what a sample shows that only the user can answer. It leaves the store as it is."""
    with tempfile.TemporaryDirectory() as scratch:
        found = sampled_questions(Graph(file, {"store": scratch}), InlinePool())
    if lines := listed_questions([question for key in found for question in found[key]]):
        heading = "\nA build will stop until the recipe answers these:"
        print(heading, *lines, sep="\n", file=sys.stderr)
