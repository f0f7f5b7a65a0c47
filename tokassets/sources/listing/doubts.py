"""What the names in a listing suggest is missing from a corpus, twice in it, or left unread."""

import mimetypes
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from itertools import product
from math import isclose
from pathlib import PurePosixPath

from tokassets.base.findings import Findings, Question
from tokassets.base.printable import some
from tokassets.sources import storage
from tokassets.sources.decoding import compression_of, has_compressed_name
from tokassets.sources.formats.base import format_of

SizeOf = Callable[[str], int]

_BESIDE_DATA = re.compile(
    r"(?i)(\.(sha\d*(sum)?|md5(sum)?|crc\w*|sig|asc|idx|index|lock|meta(data)?|etag|log|dvc|stats"
    r"|bak|backup|orig|old|sw[op]|ipynb)|~|sums)$"
)
_OF_DATA = re.compile(r"(?i)\.(zip|tar|tgz|7z|rar|lz4|snappy|br|xlsx?|avro|orc|warc|wet|mds|h5)$")
_ROWS = re.compile(rb'(\xef\xbb\xbf)?\s*\[?\s*\{\s*"|PAR1|ARROW1')
_OF_A_SERIES = re.compile(r"(.*?)(\d+)[-_. ]?of[-_. ]?(\d+)")
_OF_A_COPY = re.compile(r"(?i)( ?\(\d+\)|[ _-]+copy( ?\(?\d+\)?)?)$")
_OF_A_VERSION = re.compile(
    r"(?i)[ ._-](old|bak|backup|orig|sample|subset|small|tiny|head|fixed|clean(ed)?|filtered"
    r"|dedup\w*|final|shuffled|v)[_-]?(\d+k?)?$"
)
_OF_A_MASK = re.compile(r"(?i)(?<![a-z])(masks?|labels?|loss)(?![a-z])")
A_WHOLE = re.compile(
    r"(?i)(?<![a-z])(all|full|complete|combined|merged|raw|original)(?![a-z])[^/]*$"
)
_MOST_OPENED = 64
_MOST_IN_A_SERIES = 10**6


def unread(why: str, names: list[str], remedy: str) -> Question:
    problem = f"{len(names):,} files are not read, {why}: {some(sorted(names))}"
    return Question("unread_files", problem, remedy)


def is_beside_data(name: str) -> bool:
    """Say whether a name is that of a checksum, an index, a log or a backup."""
    return _BESIDE_DATA.search(name) is not None


def of_unknown_format(root: str | None, names: list[str], kept: list[str]) -> Findings:
    """Ask about the files that look like data, by name or by content, and note the others."""
    kept_patterns = {_pattern(name.rpartition(".")[0]) for name in kept}
    opened: dict[str, bool] = {}  # by pattern

    def is_data(name: str) -> bool:
        path = PurePosixPath(name)
        if is_beside_data(name):
            return False
        if has_compressed_name(name) or _OF_DATA.search(name):
            return True
        if any(map(format_of, (f"a{suffix}" for suffix in path.suffixes))):
            return True
        media = mimetypes.types_map.get(path.suffix.lower(), "")
        if media and not media.endswith(("plain", "octet-stream")):
            return False
        if _pattern(name) in kept_patterns or (not path.suffix and re.search(r"\d", path.name)):
            return True
        may_open = root and storage.is_local(root) and len(opened) < _MOST_OPENED
        if may_open and _pattern(name) not in opened:
            head = storage.read_head(f"{root}/{name}") or b""
            opened[_pattern(name)] = bool(_ROWS.match(head) or compression_of(head))
        return opened.get(_pattern(name), False)

    data = [name for name in names if is_data(name)] if kept else []
    findings = Findings()
    if data:
        remedy = "Rename or unpack them; or to read every file alike, give the source `format`."
        findings.questions.append(unread("since their names give no format", data, remedy))
    if others := sorted(set(names) - set(data)):
        findings.notes.append(f"{len(others):,} files are of no known format: {some(others)}.")
    return findings


def _pattern(name: str) -> str:
    return re.sub(r"\d+", "0", name)


def of_series(chosen: list[str], present: Collection[str]) -> Findings:
    """Ask about gaps in files such as `train-00003-of-00008`. The first few are only a sample."""
    wanted = {match.group(1, 3) for name in chosen if (match := _OF_A_SERIES.match(name))}
    series: dict[tuple[str, ...], set[int]] = defaultdict(set)
    for match in filter(None, map(_OF_A_SERIES.match, present if wanted else ())):
        if match.group(1, 3) in wanted and not is_beside_data(match.string):
            series[match.group(1, 3)].add(int(match[2]))
    findings = Findings()
    stems = Counter(stem for stem, _ in wanted)
    if twice := sorted(f"{stem}*-of-{total}" for stem, total in wanted if stems[stem] > 1):
        problem = f"These series may hold the same rows, and would all be read: {some(twice)}"
        findings.questions.append(Question("copied_files", problem, "Name one of them in `path`."))
    for (stem, total), numbers in sorted(series.items()):
        count, label = int(total), f"{stem}*-of-{total}"
        if len(numbers) >= count or max(numbers) > count or count > _MOST_IN_A_SERIES:
            continue
        # Padded numbers count from 0, but for those that reach the total.
        first = int(count in numbers or (min(numbers) == 1 and not total.startswith("0")))
        if gaps := sorted(set(range(first, max(numbers))) - numbers):
            problem = (
                f"{len(numbers):,} of the {count:,} files {label} are there, and before the last "
                f"of them these are missing: {some([*map(str, gaps)])}"
            )
            findings.questions.append(Question("missing_files", problem, "Copy them too."))
        else:
            findings.notes.append(
                f"The first {len(numbers):,} of {count:,} files {label} are read."
            )
    return findings


def of_lost_parts(chosen: list[str], present: Collection[str]) -> Findings:
    """Ask about the files of which only Hadoop's checksum, `.NAME.crc`, is left."""
    checked = (re.fullmatch(r"(.*/|)\.(part-[^/]+)\.crc", name) for name in present)
    folders = {name.rpartition("/")[0] for name in chosen}
    lost = [
        match[1] + match[2]
        for match in filter(None, checked)
        if match[1].rstrip("/") in folders and match[1] + match[2] not in present
    ]
    problem = f"{len(lost):,} files are missing, though their checksums are there: {some(lost)}"
    return Findings([], [Question("missing_files", problem, "Copy them too.")] if lost else [])


def of_copies(sizes: dict[str, int]) -> Findings:
    """Ask about files that differ only in extension, or as a copy or a whole is named."""
    by_stem, copied = defaultdict(list), defaultdict(list)
    for name, size in sizes.items():
        if format_of(name) and size:
            stem = name.rsplit(".", 2 if has_compressed_name(name) else 1)[0]
            by_stem[stem].append(name)
            copied[_OF_A_COPY.sub("", stem), size].append(name)
    groups = dict.fromkeys(tuple(g) for g in (*by_stem.values(), *copied.values()) if len(g) > 1)
    for stem, names in by_stem.items():
        if (original := _OF_A_VERSION.sub("", stem)) != stem and original in by_stem:
            groups[by_stem[original][0], names[0]] = None
    total = sum(sizes.values())
    for name in filter(A_WHOLE.search, sizes if len(sizes) > 2 else ()):
        if isclose(sizes[name], total - sizes[name], rel_tol=0.02):
            groups[name, "all the others"] = None
    if not groups:
        return Findings()
    problem = (
        f"{sum(map(len, groups)):,} files look like copies of each other, and would all be read: "
        + some([" = ".join(group) for group in groups])
    )
    remedy = "If they hold the same rows, name one kind in `path`, as in `data/*.parquet`."
    return Findings([], [Question("copied_files", problem, remedy)])


def of_masks(tokens: list[str], others: Iterable[str], size_of: SizeOf) -> Findings:
    """Ask about files that are named as masks, and have a value for each id of a file of tokens."""
    named = [name for name in others if _OF_A_MASK.search(name.rpartition("/")[2])]
    plain = [n for n in tokens if not _OF_A_MASK.search(n.rpartition("/")[2])] if named else []
    sizes = {size_of(name) for name in plain}
    masks = [name for name in named if any(_is_parallel(size_of(name), size) for size in sizes)]
    if not masks:
        return Findings()
    problem = f"{len(masks):,} files look like masks, and are not used as such: {some(masks)}"
    remedy = (
        "To use one, name it as its format does: see docs/imports.md. To train on every id, name "
        "only the tokens in `path`, and give the source `labels: false`."
    )
    return Findings([], [Question("mask", problem, remedy, answered_by="labels")])


def _is_parallel(size: int, other: int) -> bool:
    headers = (0, 128, 1024)  # none, NumPy's and llm.c's
    return any(
        (size - header) * width == (other - other_header) * other_width > 0
        for header, other_header in product(headers, repeat=2)
        for width, other_width in product((1, 2, 4, 8), repeat=2)
    )
