"""Sorted lists of texts, in which all the values of a block are searched for at once."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tokassets.base.arrow import bytes_between, texts_of, to_arrow
from tokassets.sources.conditions import EXACT_NUMBERS, TRUTHS
from tokassets.sources.values import NULL, NUMBER, Booleans, FieldBlock, as_array, as_flags

# How a value is spelled before it is compared.
Form = Literal["text", "loose", "tail", "host", "host_of_url", "page", "folder", "query"]

_HOST = r"(?s)^\s*(?:[^/?#]*//)?(?:[^/?#@]*@)?(?:\*?\.)?([^/?#:\s]*?)\.?(?:[/?#:\s].*)?$"
_URL = r"//|^[^/\s]+\.[^/\s]+/"
_PAGE = (
    r"(?is)^\s*(?:[^/?#]*//)?(?:[^/?#@]*@)?(?:www\d?\.)?(?P<host>[^/?#:\s]*?)\.?(?::\d+)?"
    r"(?P<path>(?:[/?][^#]*?)?(?:#[!/].*?)?)(?:#.*)?\s*$"
)
_TRACKER = r"(?:utm_\w+|\w+clid|igshid|mc_[ce]id)=[^&#]*"
_NUMERAL = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"


def _as_text(texts: Any) -> Any:
    return texts.cast(pa.large_string())


def _as_bytes(texts: Any) -> Any:
    return texts.cast(pa.large_binary())


def joined_texts(*parts: Any) -> Any:
    """Join arrays of texts item by item. Bytes stand for the same text in every item."""
    columns = [texts_of([part])[0] if isinstance(part, bytes) else part for part in parts]
    return pc.binary_join_element_wise(*columns, texts_of([b""])[0])


def loosely(texts: Any) -> Any:
    """Return texts without what hands and tools change: case, padding, idle zeros, `@` or `/`."""
    plain = pc.utf8_trim(pc.utf8_lower(pc.utf8_trim_whitespace(_as_text(texts))), "@/")
    if pc.any(pc.ends_with(plain, ".git")).as_py():
        plain = pc.replace_substring_regex(plain, r"\.git$", "")
    return _as_bytes(pc.replace_substring_regex(plain, r"^(?:0*(\d+)(?:\.0+)?$|[ur]/)", r"\1"))


def tails(texts: Any) -> Any:
    """Return `7a` for `<urn:uuid:7A>` or `https://a.org/7a/`: the id that stands at the end."""
    plain = pc.utf8_rtrim(_as_text(texts), ">/ ")
    return loosely(pc.replace_substring_regex(plain, "(?s)^.*[:/]", ""))


def hosts_of(texts: Any) -> Any:
    """Return `www.example.com` for `https://WWW.example.com/a`."""
    return pc.utf8_lower(pc.replace_substring_regex(_as_text(texts), _HOST, r"\1"))


def reversed_hosts(texts: Any) -> Any:
    """Return `moc.elpmaxe.www.` for `https://www.example.com/a`, so that a domain is a prefix."""
    return joined_texts(_as_bytes(pc.utf8_reverse(hosts_of(texts))), b".")


def _hosts_of_urls(texts: Any) -> Any:
    is_url = pc.match_substring_regex(texts, _URL)
    return pc.if_else(is_url, reversed_hosts(texts), texts_of([b""])[0])


def bare_pages(texts: Any) -> Any:
    """Return `example.com/a/` for `https://WWW.Example.com:443/a/#top`."""
    parts = pc.extract_regex(_as_text(texts), _PAGE)
    host, path = (pc.struct_field(parts, name) for name in ("host", "path"))
    host, path = _as_bytes(pc.utf8_lower(host)), _as_bytes(_untracked(path))
    return pc.coalesce(joined_texts(host, path), texts)


def _untracked(paths: Any) -> Any:
    """Return paths without what a link gains when it is shared, or copied out of HTML."""
    if not pc.any(pc.match_substring(paths, "=")).as_py():
        return paths
    paths = pc.replace_substring(paths, "&amp;", "&")
    paths = pc.replace_substring_regex(paths, f"&{_TRACKER}", "")
    paths = pc.replace_substring_regex(paths, rf"\?{_TRACKER}&", "?")
    return pc.replace_substring_regex(paths, rf"\?{_TRACKER}", "")


def unslashed(texts: Any) -> Any:
    return _as_bytes(pc.utf8_rtrim(_as_text(texts), "/"))


def as_folders(pages: Any) -> Any:
    """Return bare pages so that each is a prefix of those below it, or with more parameters."""
    slashed = pc.replace_substring(pc.replace_substring(pages, "?", "/"), "&", "/")
    return joined_texts(slashed, b"/")


def _sorted_queries(texts: Any) -> Any:
    """Return the pages that have several parameters with those in order, and "" for other texts."""
    places = np.flatnonzero(as_flags(pc.match_substring_regex(texts, r"^\S+\?\S+&")))
    pages = bare_pages(texts.take(as_places(places))).to_pylist()
    ordered = [
        page + b"?" + b"&".join(sorted(query.split(b"&")))
        for page, _, query in (page.partition(b"?") for page in pages)
    ]
    which = np.full(len(texts), len(places))
    which[places] = np.arange(len(places))
    return texts_of([*ordered, b""]).take(as_places(which))


FORMS: dict[Form, Callable[[Any], Any]] = {
    "text": lambda texts: texts,
    "loose": loosely,
    "tail": tails,
    "host": reversed_hosts,
    "host_of_url": _hosts_of_urls,
    "page": lambda texts: joined_texts(unslashed(bare_pages(texts)), b"/"),
    "folder": lambda texts: as_folders(unslashed(bare_pages(texts))),
    "query": _sorted_queries,
}


class Spellings:
    """The distinct values of a block in each form, made when it is first needed."""

    def __init__(self, block: FieldBlock) -> None:
        self.block = block
        self._texts: dict[Form, Any] = {}

    def __getitem__(self, form: Form) -> Any:
        if form not in self._texts:
            self._texts[form] = FORMS[form](self.block.texts)
        return self._texts[form]


@dataclass(frozen=True)
class ValueList:
    """A sorted list of texts in one form. If they are prefixes, none starts with another."""

    texts: Any
    form: Form = "text"
    are_prefixes: bool = False

    @classmethod
    def of(cls, texts: Any, form: Form = "text", are_prefixes: bool = False) -> Self:
        """`texts` are in that form already."""
        listed = cls(texts.take(pc.array_sort_indices(texts)), form, are_prefixes)
        if not are_prefixes or len(texts) < 2:
            return listed
        if not (is_covered := as_flags(pc.less(listed.texts[1:], listed._ends[:-1]))).any():
            return listed
        covering = np.flatnonzero(is_covered)
        reach = np.zeros(len(texts), dtype=np.int64)
        ends = listed._ends.take(as_places(covering))
        reach[covering + 1] = as_array(pc.search_sorted(listed.texts, ends), np.int64)
        kept = np.flatnonzero(np.arange(len(texts)) >= np.maximum.accumulate(reach))
        return cls(listed.texts.take(as_places(kept)), form, are_prefixes)

    def to_bytes(self) -> bytes:
        _, offsets, data = self.texts.buffers()
        edges = np.frombuffer(offsets, np.int64, len(self.texts) + 1)
        return b"".join([struct.pack("<Q", len(edges)), edges.data, data or b""])

    @classmethod
    def from_bytes(cls, content: memoryview, form: Form, are_prefixes: bool) -> Self:
        edges = np.frombuffer(content, np.int64, struct.unpack_from("<Q", content)[0], 8)
        return cls(bytes_between(edges, content[8 + edges.nbytes :]), form, are_prefixes)

    @cached_property
    def _ends(self) -> Any:
        """For each listed text, a text above all that start with it. No UTF-8 has this byte."""
        return joined_texts(self.texts, b"\xff")

    @cached_property
    def _numbers(self) -> NDArray[np.float64]:
        texts = _as_text(self.texts)
        numerals = texts.filter(pc.match_substring_regex(texts, _NUMERAL)).to_pylist()
        numbers = np.array(numerals, dtype=np.float64)
        return np.unique(numbers[abs(numbers) < EXACT_NUMBERS])

    @cached_property
    def _truths(self) -> list[bytes]:
        return [truth.encode() for truth in TRUTHS if _are_word(self.texts, truth.encode()).any()]

    def holds(self, values: Spellings) -> Booleans:
        """Say which of a block's distinct values match the list."""
        block = values.block
        if not (len(self.texts) and len(block.kinds)):
            return np.zeros(len(block.kinds), dtype=np.bool_)
        texts = values[self.form]
        after = as_array(pc.search_sorted(self.texts, texts, side="right"), np.int64)
        nearest = as_places(np.maximum(after - 1, 0))
        if self.are_prefixes:
            is_match = as_flags(pc.less(texts, self._ends.take(nearest))) & (after > 0)
        else:
            is_match = as_flags(pc.equal(texts, self.texts.take(nearest)))
            if self.form == "text":
                is_match |= self._equals(block)
        has_text: Booleans = (block.kinds != NULL) & ~block.are_unreadable()
        return is_match & has_text

    def _equals(self, block: FieldBlock) -> Booleans:
        """Say which values are a listed number or truth, however that is spelled."""
        is_equal: Booleans = block.kinds == NUMBER
        if is_equal.any() and len(numbers := self._numbers):
            nearest = np.minimum(numbers.searchsorted(block.numbers), len(numbers) - 1)
            is_equal &= numbers[nearest] == block.numbers
        else:
            is_equal[:] = False
        for truth in self._truths:
            is_equal |= _are_word(block.texts, truth)
        return is_equal


def any_holds(lists: Sequence[ValueList], values: Spellings) -> Booleans:
    is_match = np.zeros(len(values.block.kinds), dtype=np.bool_)
    for one in (one for one in lists if len(one.texts)):
        is_match |= one.holds(values)
    return is_match


def as_places(places: NDArray[Any]) -> Any:
    return to_arrow(places.astype(np.int64, copy=False))


def _are_word(texts: Any, word: bytes) -> Booleans:
    """Say which texts are `word` in any letter case."""
    is_word: Booleans = as_array(pc.binary_length(texts), np.int64) == len(word)
    alike = texts.take(as_places(np.flatnonzero(is_word))).to_pylist()
    is_word[is_word] = [text.lower() == word for text in alike]
    return is_word
