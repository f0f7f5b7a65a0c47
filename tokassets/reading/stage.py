"""What the stages of mixtures and packings share.

An index is planned whole, whichever partitions run; a partition is a slice of its training split.
"""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import closing
from itertools import pairwise
from typing import TypeVar

import numpy as np

from tokassets.base.arrays import Records
from tokassets.base.errors import DamagedError
from tokassets.base.printable import spelled
from tokassets.reading.spans import PADDING
from tokassets.reading.stream import IndexAddress, IndexManifest, Stream, trace_spans
from tokassets.recipe.outcome import StoredUnit
from tokassets.recipe.pages import Chart, Markdown, Metadata, Previews, fenced, plotted, wrapped
from tokassets.recipe.stage import Context, Resolved
from tokassets.tokenizers.stage import TokenizerUser

Index = TypeVar("Index", bound=IndexManifest)
_SAMPLE_TOKENS = 400
_LEAST_BUCKET_TOKENS = 40
_ROWS_AT_ONCE = 1 << 12
_MOST_ROWS_SEARCHED = 1 << 18
_PREVIEWS_VERSION = 3  # raise it when they would be drawn otherwise


class IndexStage(TokenizerUser[Index, Resolved]):
    @abstractmethod
    def charts(self, manifest: Index) -> dict[str, Chart]:
        """Return the charts, by their names in the metadata."""

    def units(self, manifest: Index) -> Iterator[StoredUnit]:
        stream = manifest.stream(self.store)
        edges = pairwise(stream.slices(self.project.partitions))
        for partition, ((start, begin), (stop, end)) in enumerate(edges):
            size = manifest.size * stop // len(stream) - manifest.size * start // len(stream)
            yield StoredUnit(str(partition), partition, stop - start, end - begin, size)

    def metadata(self, context: Context, manifest: Index) -> Metadata:
        return super().metadata(context, manifest) | self._previews(context, manifest)

    def _previews(self, context: Context, manifest: Index) -> Metadata:
        """Return the samples and plots, which are made once.

        A worker decodes, and not the driver.
        """
        version = f"{_PREVIEWS_VERSION} {self.page_settings}"
        previews = Previews(self.store, manifest.fingerprint, version)
        if (markdown := previews.recall()) is None:
            with closing(context.pool.start(_sample, [manifest.address(self.store)])) as sampling:
                context.start_others()
                # Drawn here: in a worker, matplotlib's memory would add to the engine's.
                charts = self.charts(manifest)
                markdown = {label: plotted(chart) for label, chart in charts.items()}
                try:
                    [(_, markdown["sample"])] = sampling
                except DamagedError as damage:  # the export that needs the file will rebuild it
                    return {"sample": str(damage)}
            previews.remember(markdown)
        return {label: Markdown(text) for label, text in markdown.items()}


def _sample(index: IndexAddress) -> str:
    """Return the start of the first row; and, of several buckets, the start of each one's first
    span.
    """
    stream = index.stream()
    names = stream.table.bucket_names
    if len(names) == 1:
        return fenced(_shown(stream, stream.rows(0, 1).clipped(0, _SAMPLE_TOKENS)))
    firsts: dict[int, Records] = {}
    length = max(_LEAST_BUCKET_TOKENS, 4 * _SAMPLE_TOKENS // len(names))
    for start in range(0, min(len(stream), _MOST_ROWS_SEARCHED), _ROWS_AT_ONCE):
        spans = stream.rows(start, min(start + _ROWS_AT_ONCE, len(stream))).spans
        spans = spans[spans["shard"] < PADDING]
        for bucket, place in zip(*np.unique(spans["bucket"], return_index=True), strict=True):
            firsts.setdefault(int(bucket), spans[place : place + 1].copy())
        if len(firsts) == len(names):
            break
    texts = []
    for bucket, name in enumerate(names):
        if (span := firsts.get(bucket)) is not None:
            span["length"] = np.minimum(span["length"], min(length, _SAMPLE_TOKENS))
            texts.append(_shown(stream, span, f"{name}: "))
        elif len(stream) > _MOST_ROWS_SEARCHED:
            texts.append(f"--- {name}: not in the first {_MOST_ROWS_SEARCHED:,} rows ---")
    return fenced("\n\n".join(texts))


def _shown(stream: Stream, spans: Records, bucket: str = "") -> str:
    lines = []
    for span in trace_spans(stream.table, spans):
        label = f"{span.source}/{span.file}, row {span.row}" if span.source else "marker"
        lines.append(f"--- {bucket}{spelled(label)} ---\n{span.text}")
    return wrapped("\n".join(lines))
