"""What each line of a list means: a value, a domain or a page. A line that is unclear is refused.

Most lines are plain, and are sorted into those three by Arrow. The others are read one by one.
"""

import ipaddress
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any
from urllib.parse import quote, unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokassets.base.arrow import texts_of
from tokassets.base.errors import DataError
from tokassets.sources.conditions import Match
from tokassets.sources.value_lists import as_places
from tokassets.sources.values import Booleans, as_flags

Refuse = Callable[[str, int], DataError]  # takes the problem, and the line's place in the list

_PLAIN_HOST = r"(?:[\w-]+\.)+[A-Za-z][A-Za-z0-9-]*"
_PLAIN_PAGE = rf"^(?:(?:https?://)?{_PLAIN_HOST}(?::\d+)?/[\w/?=&#.~+:@!()-]*)$"
_PLAIN_VALUE = r"^[\w:@=-][\w:@=/-]*$"
_PLAIN_NAME = r"^(@|[\w-]+/)[\w-]+$"  # of a user or a repository, which may stand among URLs
_PADDING = " \t\xa0\u1680\u180e\u202f\u205f\u2060\u3000\ufeff" + "".join(
    map(chr, range(0x2000, 0x2010))
)
_COMMENT = re.compile(r"#|[!;]|//(\s|$)|\[Adblock")
_LATER_COMMENT = re.compile(rf"[{_PADDING}](#|//\s).*")
_BULLET = re.compile(r"^([-*•]|\d+[.)]) +")
_BETWEEN_WORDS = re.compile(rf"[{_PADDING}]+|[,;|]+(?=[{_PADDING}]|$|https?://)")
_SEPARATORS = re.compile(r"[,;|\t]")
_FILTER_RULE = re.compile(  # of ad blockers, of browsers' extensions and of dnsmasq
    r"\|\|([^\s^$]+)\^?(?:\$(?:all|doc|document|important))?"
    r"|\*://\*\.([^\s/]+)/\*"
    r"|(?:address|local)=/([^\s/]+)/[\d.:#]*"
)
_ADDRESS = re.compile(
    r"(?P<scheme>(?:[A-Za-z][\w+.-]*:)?//)?(?:\*?\.)?"
    r"(?P<host>(?:[^\s!-,./:-@\[-^`{-~]+[.。])*[^\s!-,./:-@\[-^`{-~]+)\.?(?::\d+)?"
    r"(?P<path>[/?#].*)?"
)
# The page that a redirect leads to, or that an archive keeps.
_INNER_URL = re.compile(r"=(https?://[^&\s]+)|/(https?://\S+)")
_GROUPED = re.compile(r"\d{1,3}([,.'\s]\d{3})+")  # as a spreadsheet shows a number
_ROUNDED = re.compile(r"\d([.,]\d+)?[eE]\+(09|[1-9]\d)")
_SPREADSHEET_DIGITS = 15
_RESAVE = "format the column as text before you paste the ids, and save it again"


@dataclass
class ListLines:
    """The meanings of a list's lines, each as an Arrow array of texts."""

    values: Any  # all but comments, as they stand
    hosts: Any
    pages: Any
    sections: Any  # pages that end with `*`
    words: Any  # of lines that may hold several values, or a value and a remark
    stray_hosts: Any  # inside lines that are no addresses


@dataclass
class _Irregular:
    """Reads the lines that are not plain."""

    match: Match | None
    refuse: Refuse
    are_urls: bool  # most lines are
    first_address: int  # a title may stand above it
    found: dict[str, list[str]] = field(
        default_factory=lambda: {name: [] for name in ListLines.__match_args__}
    )

    def read(self, line: str, place: int) -> None:
        if not (line := line.strip(_PADDING)):
            return
        if _COMMENT.match(line):
            if self.match != "domain" and " " not in line and line.strip("#!;/"):
                self.found["values"].append(line)  # a hashtag, say
            return
        if self.match != "domain" and _ROUNDED.fullmatch(line):
            raise self.refuse(f"a spreadsheet has rounded the id {line}; {_RESAVE}", place)
        is_quoted = re.fullmatch(r'"([^"]|"")*"', line)
        line = line[1:-1].replace('""', '"').strip(_PADDING) if is_quoted else line
        words = [line] if is_quoted and "://" in line else _words(line)
        addresses = [_address(word, is_alone=self.match == "domain") for word in words]
        if len(words) > 1 and self.match == "domain":
            addresses = [_address(word) for word in words]
        if words and all(addresses) and not _has_space_in_path(line, addresses):
            self.found["values"] += [line, *words]
            for address in filter(None, addresses):
                self._add(address, place)
        elif line:
            self._read_other(
                line, place, has_url=any(a and (a["scheme"] or a["path"]) for a in addresses[:1])
            )

    def _read_other(self, line: str, place: int, has_url: bool) -> None:
        is_title = place < self.first_address and not re.search(r"\w\W?\.\W?[^\W\d]{2}|://", line)
        if is_title and (self.match == "domain" or self.are_urls):
            self.found["values"] += [] if self.match else [line]  # it may be no title at all
            return
        if self.match == "domain" or self.are_urls or has_url or line.startswith(("||", "@@")):
            wanted = "a domain" if self.match == "domain" else "an address"
            raise self.refuse(
                f"{line!r:.80} is not {wanted}. Put ` # ` before a remark, `#` before a line to "
                "pass over, and %20 for a space in an address",
                place,
            )
        self.found["values"].append(line)
        parts = [part.strip(_PADDING + "\"'") for part in _SEPARATORS.split(line)]
        parts += [word for word in _words(line) if re.search(r"\d", word)]
        if _GROUPED.fullmatch(line):
            parts.append(re.sub(r"\D", "", line))
        self.found["words"] += filter(None, [*parts, _LATER_COMMENT.sub("", line)])
        self.found["stray_hosts"] += re.findall(_PLAIN_HOST, line.replace("[.]", "."))

    def _add(self, address: re.Match[str], place: int) -> None:
        scheme, path = address["scheme"] or "", address["path"] or ""
        hosts = [address["host"]]
        if not hosts[0].isascii() or "xn--" in hosts[0].lower():
            with suppress(UnicodeError):
                hosts += spellings_of(hosts[0])
        is_site = path in ("", "/", "/*")
        if self.match == "domain" and not is_site:
            raise self.refuse(
                f"{address[0]!r:.80} is a page and not a domain. List only domains, or use "
                "`match: prefix`",
                place,
            )
        if self.match == "domain" or not (scheme or path):
            self.found["hosts"] += hosts
            return
        kind = "sections" if path.endswith("*") and self.match != "exact" else "pages"
        path = path.removesuffix("*") if kind == "sections" else path
        plain = unquote(path, errors="ignore")
        quoted = quote(plain, safe="/?=&#%:@+,;!*'()~")
        paths = {path, plain, quoted, re.sub("%..", lambda code: code[0].lower(), quoted)}
        if (inner := _INNER_URL.search(plain)) and (page := _address(inner[1] or inner[2])):
            self._add(page, place)
        self.found[kind] += [scheme + host + one for host in hosts for one in sorted(paths)]


def _words(line: str) -> list[str]:
    """Return the words of a line, less a remark, and less the address that a hosts file gives."""
    words: list[str] = []
    for word in _BETWEEN_WORDS.split(_BULLET.sub("", _LATER_COMMENT.sub("", line))):
        word = re.sub("^hxxp", "http", word).replace("[.]", ".")  # as reports of threats spell
        rule = _FILTER_RULE.fullmatch(word := word.strip("\"'<>"))
        word = rule[rule.lastindex or 0] if rule else word
        words += filter(None, [word] if "/" in word else _SEPARATORS.split(word))
    with suppress(ValueError):
        if len(words) > 1 and not ipaddress.ip_address(words[0].partition("%")[0]).is_global:
            return [word for word in words[1:] if "." in word] or ["localhost"]
    return words


def _has_space_in_path(line: str, addresses: Sequence[re.Match[str] | None]) -> bool:
    """Say whether a word may go on with the page before it, as in `a.org/my book.pdf`."""
    return any(
        (first["path"] or "/") != "/" and not second["scheme"] and f"{first[0]} {second[0]}" in line
        for first, second in pairwise(filter(None, addresses))
    )


def _address(word: str, is_alone: bool = False) -> re.Match[str] | None:
    """Match a domain or a URL. Only one that `is_alone` in a list of domains may lack a dot."""
    if not (address := _ADDRESS.fullmatch(word)):
        return None
    host = address["host"]
    is_host = re.search(r"[.。][^\W\d][^.]*$|^(\d+\.){3}\d+$", host)
    return address if is_host or address["scheme"] or is_alone else None


def spellings_of(domain: str) -> list[str]:
    """Return an international domain in Unicode and in Punycode, as browsers spell it."""
    import idna  # its tables are large, and few lists need them

    labels = [
        label.removeprefix("xn--").encode().decode("punycode")
        if label.startswith("xn--")
        else label
        for label in idna.uts46_remap(domain, std3_rules=False).split(".")
    ]
    encoded = (
        label if label.isascii() else "xn--" + label.encode("punycode").decode() for label in labels
    )
    return [".".join(labels), ".".join(encoded)]


def _require_unrounded(lines: Any, refuse: Refuse) -> None:
    """Refuse long numbers that all end in zeros after a spreadsheet's last digit."""
    places = np.flatnonzero(_where(lines, rf"^\d{{{_SPREADSHEET_DIGITS + 1},}}$"))
    ends = pc.binary_slice(lines.take(as_places(places)), _SPREADSHEET_DIGITS, 64)
    if _where(ends, "^0+$").all() and sum(map(len, ends[:3].to_pylist())) >= 3:
        id_ = lines[int(places[0])].as_py().decode()
        raise refuse(f"a spreadsheet has rounded the id {id_}; {_RESAVE}", int(places[0]))


def _where(lines: Any, pattern: str) -> Booleans:
    return as_flags(pc.match_substring_regex(lines, pattern))


def read_lines(texts: Sequence[bytes], match: Match | None, refuse: Refuse) -> ListLines:
    lines = texts_of(texts)
    is_ascii = ~_where(lines, "(?i)xn--")
    is_host = _where(lines, f"^{_PLAIN_HOST}$") & is_ascii
    is_page = _where(lines, _PLAIN_PAGE) & is_ascii & (match != "domain")
    is_page &= ~_where(lines, "[/=]https?://")
    is_url, is_filled = _where(lines, r"^\W?\w+://"), _where(lines, "^[^#]")
    are_urls = match != "exact" and 2 * is_url.sum() > is_filled.sum()
    is_value = _where(lines, _PLAIN_NAME if are_urls else _PLAIN_VALUE) & ~is_url
    is_value &= match != "domain"
    if is_value.any():
        _require_unrounded(lines, refuse)

    is_plain, is_address = is_host | is_page | is_value, is_host | is_url
    others = _Irregular(match, refuse, are_urls, int(is_address.argmax()) if len(texts) else 0)
    for place in np.flatnonzero(~is_plain).tolist():
        others.read(texts[place].decode(), place)
    plain = {"values": is_plain, "hosts": is_host, "pages": is_page}
    arrays = {}
    for name, found in others.found.items():
        parts = [lines.take(as_places(np.flatnonzero(plain[name])))] if name in plain else []
        arrays[name] = pa.concat_arrays([*parts, texts_of([text.encode() for text in found])])
    return ListLines(**arrays)
