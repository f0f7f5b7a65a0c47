"""Tells a folder's training files from its test files, by their names."""

import os
import re
from collections.abc import Collection
from math import isclose

from tokassets.base.findings import Findings, Question
from tokassets.base.printable import some
from tokassets.sources.listing.doubts import A_WHOLE, SizeOf, unread
from tokassets.sources.listing.folders import no_split
from tokassets.sources.settings import Source
from tokassets.sources.split_fields import SPLIT_WORDS

_HUMP = "(?-i:(?<=[a-z])(?=[A-Z]))"  # as in newsTest
_LATER_EPOCH = re.compile(r"train_epoch_\d")  # as our own exports name them
_SERIAL = re.compile(r"[0-9a-f]{8,}|\d+|-of-|[-_ ]|\..*")


def _between_marks(words: str) -> re.Pattern[str]:
    before, after = rf"(?:(?<![^-._ \d=/])|{_HUMP})", rf"(?:(?![^-._ \d/])|{_HUMP})"
    return re.compile(f"{before}({words}){after}", re.IGNORECASE)


_SPLITS = {
    split: _between_marks(f"(?:{words})(?:set|data)?") for split, words in SPLIT_WORDS.items()
}


def _splits_of(names: list[str]) -> dict[str, tuple[str, str]]:
    """Return, for each file that names a split, the last that it names and what its siblings share.

    Folders that hold all the files say nothing of any one.
    """
    shared = len(os.path.commonprefix([name.split("/")[:-1] for name in names]))  # noqa: RUF071
    splits = {}
    for name in names:
        parts = name.split("/")[shared:]
        for place, part in enumerate(parts):
            if split := next((s for s, words in _SPLITS.items() if words.search(part)), None):
                rest = _SERIAL.sub("", _SPLITS[split].sub("*", part))
                splits[name] = split, "/".join([*parts[:place], rest])
    return splits


def named_split(
    name: str, source: Source, names: list[str], is_folder: bool, findings: Findings
) -> list[str]:
    """Return the files of the split that the source asks for, by that very name or else by a
    synonym.
    """
    splits = {path: split for path, (split, _) in _splits_of(names).items()}
    meant = next((s for s, words in _SPLITS.items() if words.fullmatch(source.split)), None)
    fitting = [path for path in names if meant is None or splits.get(path) == meant]
    literal = _between_marks(re.escape(source.split))
    chosen = [path for path in fitting if literal.search(path)] or (fitting if meant else [])
    if not chosen and meant == "train" and splits:
        chosen = [path for path in names if path not in splits]
    if not chosen and (splits or is_folder):
        raise no_split(name, source, sorted(set(splits.values())))
    if chosen and (unnamed := sorted(set(names) - set(splits) - set(chosen))):
        if meant == "train":
            remedy = "To read them too, remove `split`, or name the files in `path`."
            findings.questions.append(unread("since they are named for no split", unnamed, remedy))
        else:
            findings.notes.append(f"Passed over as named for no split: {some(unnamed)}.")
    return chosen or names


def without_held_out(
    source: Source, names: list[str], is_folder: bool, findings: Findings, size_of: SizeOf
) -> list[str]:
    """Return a folder's files less the test files that are named like its training files.

    Files of tokens are named by a tool and not for their subject, so there any likeness will do.
    """
    splits = _splits_of(names)
    trained = {rest for split, rest in splits.values() if split == "train" and is_folder}
    held = {
        name: rest in trained or bool(trained and source.tokenizer)
        for name, (split, rest) in splits.items()
        if split != "train"
    }
    if left_out := [name for name in held if held[name]]:
        findings.notes.append(
            f"{len(left_out):,} files are left out as validation or test data: {some(left_out)}."
        )
        findings.questions += _of_wholes(names, splits, left_out, size_of)
    if (kept := [name for name in held if not held[name]]) and len(kept) < len(names):
        findings.questions.append(
            Question(
                "test_files",
                f"{len(kept):,} files are named as validation or test data, and would be trained "
                f"on: {some(kept)}",
                "To leave them out, give the source `split: train`.",
            )
        )
    if source.tokenizer and is_folder and (again := [*filter(_LATER_EPOCH.search, names)]):
        findings.notes.append(f"Left out as later epochs of the same tokens: {some(again)}.")
        held |= dict.fromkeys(again, True)
    return [name for name in names if not held.get(name)]


def _of_wholes(
    names: list[str], in_splits: Collection[str], left_out: list[str], size_of: SizeOf
) -> list[Question]:
    """Ask about the files that the splits beside them may have been cut from, as `all.jsonl`."""
    folders = {os.path.dirname(name) for name in left_out}
    beside = [n for n in names if n not in in_splits and os.path.dirname(n) in folders]
    if not beside:
        return []
    total = sum(map(size_of, in_splits))
    wholes = [n for n in beside if A_WHOLE.search(n) or isclose(size_of(n), total, rel_tol=0.02)]
    if not wholes:
        return []
    problem = (
        f"{len(wholes):,} files are named for no split, and may hold the test rows too: "
        + some(wholes)
    )
    remedy = "To leave them out, give the source `split: train` and `accept: [unread_files]`."
    return [Question("test_files", problem, remedy)]


def names_a_split(name: str) -> bool:
    return any(words.search(name) for words in _SPLITS.values())
