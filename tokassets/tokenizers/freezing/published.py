"""Turns a tokenizer as published into frozen files. It imports transformers: run it apart."""

import os
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path
from typing import Any

import orjson

from tokassets.base.errors import RecipeError, TransientError
from tokassets.base.findings import Findings, Question
from tokassets.base.retries import is_transient
from tokassets.tokenizers import frozen as freezing
from tokassets.tokenizers.controls import (
    add_controls,
    added_tokens,
    markers_of,
    name_controls,
    template_questions,
)
from tokassets.tokenizers.freezing.differences import difference, hard_texts, ids_of, plain_texts
from tokassets.tokenizers.freezing.files import (
    SIDE_FILES,
    Published,
    by_name,
    from_file,
    is_native,
    is_tekken,
    make_plain,
    read_backend,
)
from tokassets.tokenizers.freezing.revisions import gated

_MOST_DIGITS = 19  # what the reader holds in 64 bits
_NATIVE_FILES = ("tekken.json", "tokenizer.model", "spiece.model")
_NO_FILE_REMEDY = "Give a tokenizer.json, a tekken.json or a SentencePiece model"
# These stand for a SentencePiece model as it is. Others add steps, or number the pieces anew.
_PLAIN_CLASSES = ("TokenizersBackend", "LlamaTokenizer", "GemmaTokenizer")


def exact_json(serialized: str) -> bytes:
    """Return `serialized`, with each Unigram score spelled in digits that read back exactly.

    The JSON reader of `tokenizers` divides the digits by a power of ten, which can be off in the
    last bit. Unigram picks between equally likely splits, as of a row of dots, by that bit.
    """
    content = orjson.loads(serialized)
    if content["model"].get("type") != "Unigram":
        return serialized.encode()
    for entry in content["model"]["vocab"]:
        entry[1] = orjson.Fragment(_spell(entry[1]))
    return orjson.dumps(content)


def _spell(score: float) -> str:
    """Return digits that give `score` to that reader and to a correct one; else the shortest."""
    sign, size = "-" if score < 0 else "", abs(score)
    shortest = Decimal(repr(size))
    least = max(1, -int(shortest.as_tuple().exponent))
    for places in range(least, min(22, _MOST_DIGITS - 1 - shortest.adjusted()) + 1):
        for digits in (int(shortest.scaleb(places)), round(Decimal(size).scaleb(places))):
            if float(digits) / float(10**places) == size == digits / 10**places:
                return f"{sign}{digits}e-{places}"
    return repr(score)


@dataclass(frozen=True)
class FreezeRequest:
    """A local path, or else a commit of the Hub repository that the settings name."""

    settings: freezing.Tokenizer
    local: Path | None
    commit: str | None
    template: str | None


@dataclass
class FrozenFiles:
    files: dict[str, bytes]
    details: freezing.TokenizerDetails
    findings: Findings


def load_apart(request: FreezeRequest) -> FrozenFiles:
    """Run `load` in a process that does nothing else. torch, which takes seconds, is hidden."""
    sys.modules["torch"] = None  # type: ignore[assignment]
    # Where it is installed, AutoTokenizer gives Mistral's models no `tokenizers` tokenizer.
    sys.modules["mistral_common"] = None  # type: ignore[assignment]
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    return load(request)


def load(request: FreezeRequest) -> FrozenFiles:
    settings = request.settings
    bare = request.local if request.local and request.local.is_file() else None
    published = _from_file(bare, settings) if bare else _from_repository(request)
    backend, findings = published.backend, published.findings
    if settings.fix_mistral_regex and not getattr(backend, "fix_mistral_regex", False):
        raise RecipeError(
            f"transformers has no correction for {settings.path!r}: it makes one only in a folder "
            "or repository whose config.json is an older Mistral's, under `loader: auto`. Remove "
            "`fix_mistral_regex`, or give such a one."
        )
    templates = {"default": request.template} if request.template else published.templates
    if request.template:
        from tokassets.tokenizers.chat.templates import compile_template  # workers need no Jinja

        compile_template(request.template, f"`chat_template` ({settings.chat_template})")
    if getattr(backend.model, "dropout", None):
        backend.model.dropout = None  # ids must be repeatable
    if not backend.get_vocab_size(with_added_tokens=True):
        raise RecipeError(f"The tokenizer {settings.path!r} has no vocabulary. Check its files.")
    add_controls(backend, settings)
    tokens = name_controls(backend, published.tokens, settings)
    is_own = not request.template
    findings.questions += template_questions(backend, templates.values(), settings, is_own)

    ids = backend.get_vocab(with_added_tokens=True).values()
    specials = {
        name: backend.token_to_id(tokens[f"{name}_token"]) if f"{name}_token" in tokens else None
        for name in freezing.SPECIALS
    }
    details = freezing.TokenizerDetails(
        vocab_size=len(set(ids)),
        max_id=max(ids),
        specials=specials,
        adds_bos=specials["bos"] is not None and markers_of(backend)[0][:1] == [specials["bos"]],
        has_chat_template="default" in templates,
        model=type(backend.model).__name__,
    )
    files = _pretrained_files(backend, tokens, templates)
    backend.post_processor = None
    files[freezing.TOKENIZER_FILE] = exact_json(backend.to_str())
    chat = {"templates": templates, "variables": tokens | settings.chat_template_args}
    files[freezing.CHAT_FILE] = orjson.dumps(chat)
    _require_same_ids(published, files[freezing.TOKENIZER_FILE], settings)
    return FrozenFiles(files, details, findings)


def _from_file(file: Path, settings: freezing.Tokenizer) -> Published:
    """Run `from_file`, and compare a SentencePiece model with its own library."""
    published = from_file(file, settings)
    if is_tekken(file) or not is_native(file):
        return published
    from sentencepiece import SentencePieceProcessor

    texts = plain_texts(published.backend)
    expected = SentencePieceProcessor(model_file=str(file)).encode(texts)
    if text := difference(published.backend, texts, expected):
        published.findings.questions.append(
            Question(
                "converted_tokenizer",
                f"{file.name} is converted for the `tokenizers` library, and then gives other ids "
                f"than sentencepiece for some texts, such as {text}",
                "The model must then be run with the converted one, in the `pretrained` folder.",
            )
        )
    return published


def _from_repository(request: FreezeRequest) -> Published:
    settings, local = request.settings, request.local
    file = _published_file(request, freezing.TOKENIZER_FILE)
    if local and file and not any(local.glob("*config.json")):
        return _from_file(file, settings)
    if file is None and (native := _native_file(request)):
        return _from_native(request, native)
    if file is None and settings.loader == "file":
        raise RecipeError(f"{settings.path!r} has no tokenizer.json. Set `loader: auto`.")
    try:
        published = _from_auto(request, "Set `loader: file`" if file else _NO_FILE_REMEDY)
    except RecipeError:
        if file and settings.loader == "file":
            return _from_fetched(request, file)
        raise
    _ask_of_mistral_regex(request, published)
    if file is not None:
        written = read_backend(file)
        _compare_loaders(published, written, hard_texts(published.backend), file.name, settings)
        if settings.loader == "file":
            published.backend, published.auto = written, None
    return published


def _from_fetched(request: FreezeRequest, file: Path) -> Published:
    for name in SIDE_FILES:
        _published_file(request, name)
    return _from_file(file, request.settings)


def _native_file(request: FreezeRequest) -> Path | None:
    """Return the SentencePiece model or the `tekken.json`, if there is just one to choose."""
    for name in _NATIVE_FILES:
        if (file := _published_file(request, name)) and is_native(file):
            return file
    others = request.local.glob("*.model*") if request.local else ()
    files = [file for file in others if file.is_file() and is_native(file)]
    return files[0] if len(files) == 1 else None


def _from_native(request: FreezeRequest, file: Path) -> Published:
    """Return the ids of the file's own library, unless a model's class says how to use
    SentencePiece's.
    """
    settings = request.settings
    if settings.loader == "file":
        return _from_fetched(request, file)
    try:
        published = _from_auto(request, "Set `loader: file`")
    except RecipeError:
        if _names_a_class(request) and not is_tekken(file):
            raise
        return _from_fetched(request, file)
    if type(published.auto).__name__ not in _PLAIN_CLASSES and not is_tekken(file):
        with suppress(RecipeError):  # then there is no other reading to offer
            written = from_file(file, settings).backend
            pieces = written.get_vocab(with_added_tokens=False)
            if pieces.items() <= published.backend.get_vocab().items():
                _compare_loaders(published, written, plain_texts(written), file.name, settings)
        return published
    by_its_class = _from_fetched(request, file)
    texts = plain_texts(by_its_class.backend)
    if text := difference(published.backend, texts, ids_of(by_its_class.backend, texts)):
        by_its_class.findings.questions.append(
            Question(
                "misread",
                f"AutoTokenizer misreads {file.name}, as for {text}",
                "Give the tokenizer `loader: file` for the file's own ids, and run the model with "
                "the tokenizer in the `pretrained` folder.",
                answered_by="loader",
            )
        )
        return replace(by_its_class, templates=published.templates)
    # Stores hold shards under the hash of transformers' pipeline, so it is kept where it is right.
    unnamed = {
        name: token for name, token in by_its_class.tokens.items() if name not in published.tokens
    }
    return replace(published, tokens=published.tokens | unnamed, findings=by_its_class.findings)


def _names_a_class(request: FreezeRequest) -> bool:
    """Say whether a class, which might number the pieces anew, is to read the vocabulary."""
    config = _published_file(request, "tokenizer_config.json")
    return config is not None and b'"tokenizer_class"' in config.read_bytes()


def _from_auto(request: FreezeRequest, remedy: str) -> Published:
    from transformers import AutoTokenizer

    settings, local = request.settings, request.local
    options = {"trust_remote_code": False} | settings.model_dump(include={"fix_mistral_regex"})
    try:
        auto = AutoTokenizer.from_pretrained(
            str(local or settings.path), revision=request.commit, **options
        )
        backend = auto.backend_tokenizer
    except Exception as error:
        if is_transient(error):
            raise TransientError(f"loading {settings.path!r} failed: {error}") from error
        reason = str(error).strip().partition("\n")[0]
        raise RecipeError(
            f"AutoTokenizer gives no `tokenizers` tokenizer for {settings.path!r} without running "
            f"the repository's code ({reason}). {remedy}."
        ) from error
    if (
        local
        and not (local / freezing.TOKENIZER_FILE).is_file()
        and backend.get_vocab_size(with_added_tokens=False) <= len(auto.all_special_tokens) + 1
    ):
        # From a model's config alone, transformers makes a tokenizer that knows no words.
        raise RecipeError(f"AutoTokenizer finds no vocabulary in {local}. {remedy}.")
    make_plain(backend)
    tokens = {name: str(token) for name, token in auto.special_tokens_map.items()}
    return Published(backend, tokens, by_name(auto.chat_template), auto)


def _compare_loaders(
    published: Published, written: Any, texts: list[str], name: str, settings: freezing.Tokenizer
) -> None:
    if settings.loader == "file" or getattr(published.backend, "fix_mistral_regex", False):
        return  # the choice is made
    if text := difference(published.backend, texts, ids_of(written, texts)):
        published.findings.notes.append(
            f"AutoTokenizer and {name} give different ids, as for {text}. These ids are "
            "AutoTokenizer's, and `loader: file` gives the others."
        )


def _ask_of_mistral_regex(request: FreezeRequest, published: Published) -> None:
    """Ask which of two patterns Mistral's tokenizer is to have.

    transformers marks what it suspects. That matters only if its fix changes an id.
    """
    is_suspect = getattr(published.backend, "fix_mistral_regex", None) is False
    if not is_suspect or request.settings.fix_mistral_regex is not None:
        return
    settings = request.settings.model_copy(update={"fix_mistral_regex": True})
    fixed = _from_auto(replace(request, settings=settings), "Set `fix_mistral_regex: false`")
    texts = hard_texts(published.backend)
    if text := difference(published.backend, texts, ids_of(fixed.backend, texts)):
        published.findings.questions.append(
            Question(
                "mistral_regex",
                "transformers says that this Mistral tokenizer cuts words by a wrong pattern, "
                f"which changes the ids of texts such as {text}",
                "Give the tokenizer `fix_mistral_regex: true` for the ids of Mistral's own "
                "library, or `fix_mistral_regex: false` to keep these.",
            )
        )


def _published_file(request: FreezeRequest, name: str) -> Path | None:
    if request.local:
        return request.local / name if (request.local / name).is_file() else None

    from huggingface_hub import constants, errors, hf_hub_download

    repo, revision = request.settings.path, request.settings.revision
    try:
        file = Path(hf_hub_download(repo, name, revision=request.commit))
    except errors.GatedRepoError as error:
        raise gated(repo) from error
    except errors.EntryNotFoundError as error:
        # Offline, the cache is the repository, as it is to AutoTokenizer.
        if is_transient(error) and not constants.HF_HUB_OFFLINE:
            raise
        return None
    except errors.HfHubHTTPError as error:
        if is_transient(error):
            raise
        return None  # AutoTokenizer will say what is wrong, if anything is
    if revision != request.commit:
        with suppress(OSError, errors.EntryNotFoundError):
            # Asking by name makes the cache note the commit, which a later offline build needs.
            hf_hub_download(repo, name, revision=revision)
    return file


def _require_same_ids(published: Published, frozen: bytes, settings: freezing.Tokenizer) -> None:
    """Refuse a tokenizer that its JSON does not capture, such as one with steps in Python."""
    from tokenizers import Tokenizer as Backend

    texts = hard_texts(published.backend)
    expected = ids_of(published.backend, texts)
    if published.auto is not None and None not in expected:
        options = {"add_special_tokens": False, "split_special_tokens": False}
        expected = published.auto(texts, **options)["input_ids"]
    published.auto = published.backend = None  # a large vocabulary is not held twice
    if text := difference(Backend.from_str(frozen.decode()), texts, expected):
        raise RecipeError(
            f"{settings.path!r} cannot be frozen: once saved, it gives other ids for "
            f"{text}. Set `loader: file` to use its tokenizer.json as written."
        )


def _pretrained_files(
    backend: Any, tokens: dict[str, str], templates: dict[str, str]
) -> dict[str, bytes]:
    """Return a folder for AutoTokenizer.

    The generic class takes the JSON as it is; others rebuild it.
    """
    added = added_tokens(backend)
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        # transformers would add any other, and so change the ids of text that spells it.
        **{name: token for name, token in sorted(tokens.items()) if token in added},
    }
    files = {
        freezing.TOKENIZER_FILE: exact_json(backend.to_str()),
        "tokenizer_config.json": orjson.dumps(config, option=orjson.OPT_INDENT_2),
    }
    for name, template in templates.items():
        file = "chat_template" if name == "default" else f"additional_chat_templates/{name}"
        files[f"{file}.jinja"] = template.encode()
    return {f"{freezing.PRETRAINED}/{name}": content for name, content in files.items()}
