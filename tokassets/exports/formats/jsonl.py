"""Gzipped JSON Lines, a row a line, with no name or time in the header."""

import gzip
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import ClassVar

import numpy as np
import orjson

from tokassets.base.arrays import starts_of
from tokassets.exports.format import ExportFormat, Part
from tokassets.reading.stream import Column, Columns

_LEVEL = 1  # higher levels take several times as long for a slightly smaller file
_UNREADABLE = (EOFError, gzip.BadGzipFile, zlib.error, KeyError, TypeError, OverflowError)


class JsonLines(ExportFormat):
    name = "jsonl"
    schemes = None
    keeps_mask = takes_layout = True
    media_types: ClassVar = {".gz": "application/gzip"}

    def file_names(self, part: Part) -> list[str]:
        return [f"{part.stem}.jsonl.gz"]

    def write(self, windows: Iterable[Columns], paths: list[Path]) -> None:
        options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE
        with paths[0].open("wb") as raw, gzip.GzipFile("", "wb", _LEVEL, raw, mtime=0) as file:
            for window in windows:
                columns = (np.split(c.values, c.bounds[1:-1]) for c in window.values())
                rows = (dict(zip(window, row, strict=True)) for row in zip(*columns, strict=True))
                file.write(b"".join(orjson.dumps(row, option=options) for row in rows))

    def read(self, paths: list[Path]) -> Iterator[Columns]:
        try:
            with gzip.open(paths[0]) as file:
                while rows := [orjson.loads(line) for line in file.readlines(1 << 22)]:
                    yield {
                        name: Column(
                            np.concatenate([np.array(row[name], dtype=np.int64) for row in rows]),
                            starts_of(np.array([len(row[name]) for row in rows])),
                        )
                        for name in rows[0]
                    }
        except _UNREADABLE as error:
            raise ValueError(f"it cannot be read ({error})") from error
