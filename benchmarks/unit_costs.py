"""Prints the unit costs in docs/operations.md, in CPU time, with the driver's apart.

    PYTHONPATH=. python benchmarks/unit_costs.py

The corpora and the byte-level tokenizer are made with the tests' kit.
"""

import pickle
import tempfile
import time
from functools import partial
from pathlib import Path

from tokassets.compute.pool import STARTED, InlinePool
from tokassets.mixtures import stage
from tokassets.recipe.runner import Runner
from tokassets_tests.kit import SHORTEST, Project, make_template

METHODS = ("concat", "stratified", "whole")
SEQ_LEN = 88  # eight documents, as a block of 8,192 has of 1,000 tokens each


class TimedPool(InlinePool):
    """Counts the tasks' time as the workers', and pickling their arguments as the driver's."""

    seconds = 0.0

    def _run(self, task, items):
        yield STARTED
        for place, item in enumerate(items):
            pickle.dumps(item)
            started = time.process_time()
            result = task(item)
            self.seconds += time.process_time() - started
            yield place, result


def measure(project, units, unit, files, rows, length, packings=(), **mixture):
    for file in range(files):
        lines = (f"{unit[0]}{file}.{row} ".ljust(length, "x") for row in range(rows))
        project.write_rows(f"{unit}/{file}.jsonl", lines)
    mixtures = {"all": {"sources": ["web"]} | mixture}
    sections = {"sources": {"web": {"path": unit}}, "mixtures": mixtures}
    sections["packings"] = {m: {"from": "all", "seq_len": SEQ_LEN, "method": m} for m in packings}
    project.write_recipe(**SHORTEST | sections)
    pool = TimedPool()
    with Runner(project.graph(), pool) as run:
        for key in run.graph.stages:
            started, pool.seconds = time.process_time(), 0.0
            run.build(key)
            driver = time.process_time() - started - pool.seconds
            print(
                f"{unit:>9} {key:<17} driver {driver / units * 1e6:10.4f} us, "
                f"workers {pool.seconds / units * 1e6:10.4f} us"
            )


def measure_cut(project):
    """A cut between two files of an export reads the index file that it falls in."""
    graph = project.graph()
    mixture = graph.stages["mixture/all"].built()
    stream, file = mixture.stream(graph.store), mixture.details.splits["train"].files[0]
    started = time.process_time()
    stream.boundary(file.tokens - 1)
    print(f"      cut: {(time.process_time() - started) / file.documents * 1e6:.4f} us a document")


def measure_epochs(project):
    """Each process that reads an epoch checks the index and computes that epoch."""
    graph = project.graph()
    documents = len(graph.stages["mixture/all"].built().stream(graph.store))
    for key in ("mixture/all", *(f"packed/{method}" for method in METHODS)):
        stream = graph.stages[key].built().stream(graph.store, epoch=1)
        started = time.process_time()
        stream.rows(0, 1)
        cost = (time.process_time() - started) / documents
        print(f"    epoch {key:<17} {cost * 1e6:.4f} us a document")


def main(folder):
    project = Project(make_template(folder))
    measure(project, 1, "warmup", files=1, rows=1, length=10)
    measure(project, 2000, "file", files=2000, rows=1, length=10)
    measure(
        project, 400_000, "document", files=4, rows=100_000, length=10, packings=METHODS, dedup=True
    )
    measure_cut(project)
    measure_epochs(project)
    measure(project, 20_000_000, "token", files=4, rows=5000, length=1000)
    # 200 chunks, each of which has a slice for every other.
    stage.build_mixture = partial(stage.build_mixture, chunk=1000)
    measure(project, 200**2, "pair", files=200, rows=1000, length=10)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary, "project"))
