"""The setting `dedup`, which is `true` for exact copies, or says how near ones go too."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag, create_model

from tokassets.base.settings import Settings, Text, Texts
from tokassets.copies.signatures import LEAST_SIMILARITY

_WORD = "near"
DEFAULT_SIMILARITY = 0.8
_TRUTHS = [
    "true",
    "false",
    "yes",
    "no",
    "on",
    "off",
    "y",
    "n",
    "t",
    "f",
    "1",
    "0",
]  # as any other switch takes them


def _is_findable(similarity: float) -> float:
    if not LEAST_SIMILARITY <= similarity <= 1:
        raise ValueError(f"from {LEAST_SIMILARITY} to 1, such as 0.8, and not {similarity:g}")
    return similarity


class _NearSettings(Settings):
    near: Annotated[float, AfterValidator(_is_findable)] = Field(
        description="A document goes if one that stays has this Jaccard similarity to it, or more."
    )
    prefer: Text | None = Field(
        None,
        description="Of copies, the one with the highest number or the latest date in this field "
        "stays. By default the first does.",
    )
    chats: bool = Field(False, description="Chats and completions lose their near copies too.")


_SPARED = Field(None, description="These sources lose only their exact copies.")
# It is made so, since `except` is a word of Python's.
_FIELDS: dict[str, Any] = {"except": (Texts | None, _SPARED)}


class NearDedup(create_model("_Sparing", __base__=_NearSettings, **_FIELDS)):  # type: ignore[misc]
    """Leaves out near copies, as well as exact ones."""

    @property
    def spared(self) -> list[str]:
        return getattr(self, "except") or []


def _dedup_form(value: Any) -> str:
    return "similar" if isinstance(value, dict | NearDedup) else "equal"


def _from_a_word(value: Any) -> Any:
    if isinstance(value, str) and value.lower() == _WORD:
        return {_WORD: DEFAULT_SIMILARITY}
    if not isinstance(value, dict | NearDedup) and str(value).lower() not in _TRUTHS:
        raise ValueError(f"should be true, false, near or like {{near: 0.8}}, not {str(value)!r}")
    return value


Dedup = Annotated[
    Annotated[bool, Tag("equal")] | Annotated[NearDedup, Tag("similar")],
    Discriminator(_dedup_form),
    BeforeValidator(_from_a_word, json_schema_input_type=bool | Literal["near"] | NearDedup),
]
