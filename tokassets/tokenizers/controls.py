"""Control tokens: those that a recipe adds and names, and those that a chat template lacks."""

import re
from collections.abc import Iterable
from typing import Any

from tokassets.base.errors import RecipeError
from tokassets.base.findings import Question
from tokassets.tokenizers.frozen import Tokenizer, any_of

MISSING_TOKENS = "missing_tokens"  # the question that only chats raise
_NAME = r'(?:[\w▁.:/-]+|")'
# No model learns these as text, unlike `[INST]` or `<tools>`.
_CONTROL = re.compile(
    rf"<[|｜]{_NAME}[|｜]?>|<{_NAME}\|>|<(?:start|end)_of_\w+>|<(?:/?s|bos|eos)>",
)
_TRAINED_AS_TEXT = re.compile(r"<\|(system|user|assistant)\|>")  # by Zephyr and Tülu
_OF_MEDIA = re.compile("image|video|audio|vision")
_COMMENT = re.compile(r"\{#.*?#\}", re.DOTALL)


def added_tokens(backend: Any) -> dict[str, Any]:
    """Return the tokens that are matched whole in a text, by their content."""
    return {token.content: token for token in backend.get_added_tokens_decoder().values()}


def add_controls(backend: Any, settings: Tokenizer) -> None:
    """Apply `add_tokens`: new ones get the ids after the highest, and known ones keep theirs."""
    if not settings.add_tokens:
        return
    from tokenizers import AddedToken

    ids = backend.get_vocab(with_added_tokens=True)
    new = [token for token in settings.add_tokens if token not in ids]
    first = max(ids.values()) + 1
    controls = {content for content, token in added_tokens(backend).items() if token.special}
    wanted = [token for token in settings.add_tokens if token not in controls]
    backend.add_special_tokens([AddedToken(token, normalized=False) for token in wanted])
    if [backend.token_to_id(token) for token in new] != list(range(first, first + len(new))):
        raise RecipeError(
            f"The ids of {settings.path!r} have gaps, so `add_tokens` could give an id twice. Add "
            "the tokens to the vocabulary in its tokenizer.json, and give that file."
        )


def name_controls(backend: Any, tokens: dict[str, str], settings: Tokenizer) -> dict[str, str]:
    """Return `tokens` with `bos`, `eos` and `pad` applied, which also replace those put around a
    text.
    """
    if not settings.given("bos", "eos", "pad"):
        return tokens
    tokens = dict(tokens)
    before, after = marked = markers_of(backend)
    for name in settings.given("bos", "eos", "pad"):
        token = getattr(settings, name)
        if token not in added_tokens(backend):
            raise RecipeError(
                f"`{name}` is {token!r}, which is no control token of {settings.path!r}. Check "
                "its spelling, or list it in `add_tokens`."
            )
        swap = {backend.token_to_id(tokens.get(f"{name}_token", "")): backend.token_to_id(token)}
        before = [swap.get(id_, id_) for id_ in before] if name == "bos" else before
        after = [swap.get(id_, id_) for id_ in after] if name == "eos" else after
        tokens[f"{name}_token"] = token
    if (before, after) != marked:
        set_markers(backend, before, after)
    return tokens


def markers_of(backend: Any) -> tuple[list[int], list[int]]:
    """Return the ids that the post-processor puts before a text, and after it."""
    from tokenizers import Encoding

    # Padding gives a sequence of one token without needing any text to be encodable.
    one_token = Encoding.merge([backend.encode("", add_special_tokens=False)])
    one_token.pad(1, pad_id=(stand_in := 2**32 - 1))
    ids = backend.post_process(one_token).ids
    place = ids.index(stand_in)
    return ids[:place], ids[place + 1 :]


def set_markers(backend: Any, before: list[int], after: list[int]) -> None:
    from tokenizers import processors

    # By id, since a template cannot spell a token that has a colon.
    first, last = list(map(str, before)), list(map(str, after))
    markers = sorted({*before, *after})
    backend.post_processor = processors.TemplateProcessing(
        single=[*first, "$A", *last],
        pair=[*first, "$A", *last, *first, "$B", *last],
        special_tokens=[
            {"id": str(id_), "ids": [id_], "tokens": [backend.id_to_token(id_)]} for id_ in markers
        ],
    )


def template_questions(
    backend: Any, templates: Iterable[str], settings: Tokenizer, is_own: bool
) -> list[Question]:
    """Ask about the control tokens that chat templates spell and the vocabulary lacks.

    Some publishers train their markup for tools as text, so that of an `is_own` template may be.
    """
    source = _COMMENT.sub("", "\n".join(templates))
    unknown = any_of(added_tokens(backend).keys() - {""}).sub(" ", source)
    missing = [t for t in dict.fromkeys(_CONTROL.findall(unknown)) if not _OF_MEDIA.search(t)]
    if all(_TRAINED_AS_TEXT.fullmatch(t) or (is_own and "tool" in t) for t in missing):
        return []
    return [
        Question(
            MISSING_TOKENS,
            f"The chat template writes {len(missing):,} control tokens that the tokenizer lacks, "
            "so each would be trained as several tokens of text",
            f"Give the tokenizer `add_tokens: {[*settings.add_tokens, *missing]}`.",
        )
    ]
