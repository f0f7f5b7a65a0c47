"""The values that a condition lists: what matches them, and what only nearly does."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product
from string import ascii_lowercase
from typing import Any, Self

import orjson
import pyarrow as pa
import pyarrow.compute as pc

from tokassets.base.arrow import texts_of
from tokassets.base.errors import DataError
from tokassets.sources.cells import TRUTH_WORDS, truth_of
from tokassets.sources.conditions import TRUTHS, Match, number_of
from tokassets.sources.list_lines import ListLines, read_lines
from tokassets.sources.value_lists import (
    FORMS,
    Form,
    ValueList,
    as_folders,
    bare_pages,
    joined_texts,
    loosely,
    reversed_hosts,
    tails,
    unslashed,
)

_SCHEME = "^[^/]*//"
_AN_ID = r"^[\w.-]*\d[\w.-]*$"
_LANGUAGE = re.compile("[a-z]{2,3}")


@dataclass(frozen=True)
class Listed:
    matching: list[ValueList]
    near: list[ValueList] = field(default_factory=list)  # the author may have meant these too
    below: list[ValueList] = field(default_factory=list)  # the pages under a listed one
    has_null: bool = False
    is_inline: bool = False
    are_flags: bool = False  # it lists only `true` or `false`
    are_words: bool = False  # it lists no number and no flag

    @property
    def is_empty(self) -> bool:
        return not any(len(one.texts) for one in self.matching)

    @classmethod
    def of(cls, lines: ListLines, match: Match | None) -> Self:
        if match == "domain":
            return cls([_domains(lines.hosts, "host")])
        strays = _domains(lines.stray_hosts, "host_of_url")
        if match == "prefix":
            starts = _starts(_all(lines.hosts, lines.pages, lines.sections))
            near = ValueList.of(loosely(lines.words), "loose")
            sites = _domains(lines.hosts, "host_of_url")
            return cls([ValueList.of(lines.values, "text", True), starts, sites], [near, strays])
        if match == "exact":  # a page with its scheme then means that very text
            is_url = pc.match_substring_regex(lines.values, _SCHEME)
            loose = loosely(_all(lines.values.filter(pc.invert(is_url)), lines.words))
            bare = lines.pages.filter(pc.invert(pc.match_substring_regex(lines.pages, _SCHEME)))
            near_sites = _domains(lines.hosts, "host_of_url")
            return cls(
                [ValueList.of(lines.values), ValueList.of(lines.pages), _pages(bare)],
                [ValueList.of(loose, "loose"), near_sites, strays],
            )
        return cls._as_meant(lines, strays)

    @classmethod
    def _as_meant(cls, lines: ListLines, strays: ValueList) -> Self:
        """Return a list with no `match`, in which each line is a site, a page or a value."""
        stems = unslashed(bare_pages(lines.pages))
        queries = stems.filter(pc.match_substring(stems, "?"))
        is_page = pc.is_in(lines.values, lines.pages)  # and so is matched as one
        values = lines.values.filter(pc.invert(is_page))
        starred = values.filter(pc.match_substring_regex(values, r"^\w.*[/.:_-]\*$"))
        wrapped = values.filter(pc.match_substring(values, ":"))
        ids = values.filter(pc.match_substring_regex(values, _AN_ID))
        matching = [
            ValueList.of(values),
            ValueList.of(pc.binary_slice(starred, 0, -1), "text", are_prefixes=True),
            _domains(lines.hosts, "host_of_url"),
            ValueList.of(joined_texts(stems, b"/"), "page"),
            _starts(lines.sections),
            _queries(queries),
        ]
        spellings = _all(lines.values, lines.words, _names(stems), tails(wrapped))
        near = [
            ValueList.of(loosely(spellings), "loose"),
            ValueList.of(loosely(ids), "tail"),
            _domains(lines.hosts, "host"),
            strays,
            _pages(pc.replace_substring_regex(queries, r"\?.*", "")),
        ]
        return cls(matching, near, [ValueList.of(as_folders(stems), "folder", True)])

    @classmethod
    def inline(cls, values: Sequence[str | None]) -> Self:
        """Return values that a recipe lists. An equal value matches, or a flag in any spelling."""
        texts = [value for value in values if value is not None]
        flags = [text for text in texts if text.lower() in TRUTHS]
        spellings = [
            case(word) for word in _synonyms(flags) for case in (str, str.upper, str.title)
        ]
        listed = _encoded(texts)
        languages = filter(_LANGUAGE.fullmatch, texts)
        variants = ["".join(parts) for parts in product(languages, "-_", ascii_lowercase)]
        near = [
            ValueList.of(loosely(texts_of(listed + _encoded(_synonyms(texts)))), "loose"),
            ValueList.of(loosely(texts_of(_encoded(variants))), "loose", are_prefixes=True),
        ]
        words = [value for value in listed if len(value.split()) == 1 and b"+" not in value]
        try:
            lines = read_lines(words, "exact", lambda problem, _: DataError(problem))
            near += [_domains(lines.hosts, "host_of_url"), _pages(lines.pages)]
        except DataError:  # they are no addresses, or were not pasted from a spreadsheet
            pass
        has_code = any(number_of(text) is not None or truth_of(text) is not None for text in texts)
        return cls(
            [ValueList.of(texts_of(listed + _encoded(spellings)))],
            near,
            has_null=None in values,
            is_inline=True,
            are_flags=bool(flags) and flags == texts,
            are_words=any(texts) and not has_code,
        )

    def to_bytes(self) -> bytes:
        """Return a line of JSON with the sizes of the lists, and then those."""
        header: list[list[Any]] = []
        parts = []
        for group in (self.matching, self.near, self.below):
            header.append([])
            for one in (one for one in group if len(one.texts)):
                content = one.to_bytes()
                parts.append(content + bytes(-len(content) % 8))
                header[-1].append([len(parts[-1]), one.form, one.are_prefixes])
        line = orjson.dumps(header)
        return b"".join([line, b" " * (7 - len(line) % 8), b"\n", *parts])

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        start = content.index(b"\n") + 1
        groups: list[list[ValueList]] = []
        for group in orjson.loads(content[:start]):
            groups.append([])
            for size, form, are_prefixes in group:
                part = memoryview(content)[start : (start := start + size)]
                groups[-1].append(ValueList.from_bytes(part, form, are_prefixes))
        return cls(groups[0], groups[1], groups[2])


def _all(*arrays: Any) -> Any:
    return pa.concat_arrays(arrays)


def _encoded(texts: Sequence[str]) -> list[bytes]:
    return [text.encode(errors="replace") for text in texts]


def _synonyms(texts: Sequence[str]) -> list[str]:
    """Return every spelling of the flags that are among the texts."""
    truths = {truth_of(text) for text in texts}
    return [word for truth, words in TRUTH_WORDS.items() if truth in truths for word in words]


def _domains(hosts: Any, form: Form) -> ValueList:
    return ValueList.of(reversed_hosts(hosts), form, are_prefixes=True)


def _pages(pages: Any) -> ValueList:
    return ValueList.of(FORMS["page"](pages), "page")


def _queries(pages: Any) -> ValueList:
    """Return the pages with several parameters, to be matched in any order."""
    return ValueList.of(FORMS["query"](pages.filter(pc.match_substring(pages, "&"))), "query")


def _names(pages: Any) -> Any:
    """Return `me/repo` for `github.com/me/repo`: a row may have that in place of the page."""
    is_named = pc.match_substring_regex(pages, r"^[^/]+(/[\w.@-]+){1,2}$")
    return pc.replace_substring_regex(pages.filter(is_named), "^[^/]+/(users?/)?", "")


def _starts(addresses: Any) -> ValueList:
    """Return addresses as prefixes of pages. A host alone is no prefix of a longer host."""
    pages = bare_pages(addresses)
    has_path = pc.match_substring_regex(pages, "[/?]")
    return ValueList.of(pc.if_else(has_path, pages, joined_texts(pages, b"/")), "page", True)
