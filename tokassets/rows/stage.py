"""What the stages of mixtures and packings share.

An index is planned whole, whichever partitions run; a partition is a slice of its training split.
"""

from abc import abstractmethod
from collections.abc import Sequence
from contextlib import closing
from typing import TypeVar

from tokassets.core.errors import DamagedError
from tokassets.core.stage import (
    Chart,
    Context,
    Markdown,
    Metadata,
    Outcome,
    Plan,
    Tally,
    fenced,
    plotted,
)
from tokassets.rows.stream import IndexAddress, IndexManifest, trace_spans
from tokassets.tokenizers.stage import TokenizerUser

Index = TypeVar("Index", bound=IndexManifest)
_SAMPLE_TOKENS = 400


class IndexStage(TokenizerUser[Index]):
    @abstractmethod
    def make(self, context: Context) -> tuple[Index, bool]:
        """The index as the store has it or as it was made now, and whether it is new."""

    @abstractmethod
    def charts(self, manifest: Index) -> dict[str, Chart]:
        """By their names in the metadata."""

    def plan(self, context: Context, partitions: Sequence[int]) -> Plan[Index]:
        return Plan(lambda _: self._outcome(*self.make(context), partitions))

    def _outcome(self, manifest: Index, is_new: bool, partitions: Sequence[int]) -> Outcome[Index]:
        stream = manifest.stream(self.store)
        edges = stream.slices(self.project.partitions)
        shares = {}
        for partition in partitions:
            (start, begin), (stop, end) = edges[partition : partition + 2]
            size = manifest.size * stop // len(stream) - manifest.size * start // len(stream)
            shares[partition] = Tally().count(is_new, stop - start, end - begin, size)
        return Outcome(manifest, shares, is_new)

    def metadata(self, context: Context, manifest: Index) -> Metadata:
        return super().metadata(context, manifest) | self._previews(context, manifest)

    def _previews(self, context: Context, manifest: Index) -> Metadata:
        """Made once and kept. A worker decodes, since no token passes through the driver."""
        name = f"previews/{manifest.fingerprint}.json"
        if not (markdown := self.store.recall(name, dict[str, str])):
            with closing(context.pool.start(_sample, [manifest.address(self.store)])) as sampling:
                context.start_others()
                # Drawn here: in a worker, matplotlib's memory would add to the engine's.
                markdown = {label: plotted(chart) for label, chart in self.charts(manifest).items()}
                try:
                    [(_, markdown["sample"])] = sampling
                except DamagedError as damage:  # the export that needs the file will rebuild it
                    return {"sample": self.project.redact(str(damage))}
            self.store.remember(name, markdown)
        return {label: Markdown(text) for label, text in markdown.items()}


def _sample(index: IndexAddress) -> str:
    stream = index.stream()
    lines = []
    for span in trace_spans(stream.table, stream.rows(0, 1).clipped(0, _SAMPLE_TOKENS)):
        label = f"{span.source}/{span.file}, row {span.row}" if span.source else "marker"
        lines.append(f"--- {label} ---\n{span.text}")
    return fenced("\n".join(lines))
