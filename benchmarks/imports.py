"""How fast files that are tokens already become shards.

    python benchmarks/imports.py TEXT.jsonl

The `text` of that file's first rows is tokenized, and repeated to fill a source of each format.
The time is that of hashing the source and making shards, from before the workers start; the last
column is that of a first mixture with `dedup`, which decodes every text. The tokenizer is
frozen beforehand. The shards must hold the ids.
"""

import argparse
import gzip
import json
import os
import resource
import shutil
import struct
import tempfile
import time
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tokassets.layouts.megatron import encode_index
from tokassets.recipe.graph import Graph
from tokassets.recipe.runner import Runner
from tokassets.store.shard_file import Shard
from tokassets.tokenizers.frozen import Frozen, vocabulary


def write_megatron(folder, ids, lengths):
    ids.tofile(folder / "a.bin")
    (folder / "a.idx").write_bytes(encode_index(lengths, ids.dtype.name))
    return {"format": "megatron"}


def write_nanotron(folder, ids, lengths):
    ids.tofile(folder / "a.ds")
    np.cumsum(lengths).tofile(folder / "a.ds.index")
    return {"format": "nanotron"}


def write_olmo(folder, ids, lengths):
    ids.tofile(folder / "a.npy")
    ends = np.cumsum(lengths)
    lines = "".join(f"{start},{end}\n" for start, end in zip(ends - lengths, ends, strict=True))
    (folder / "a.csv.gz").write_bytes(gzip.compress(lines.encode(), 1))
    return {"format": "olmo"}


def write_llmc(folder, ids, lengths):
    with (folder / "a.bin").open("wb") as file:
        file.write(struct.pack("<4i", 278895051, 1, len(ids), ids.itemsize).ljust(1024, b"\0"))
        np.roll(ids, 1).tofile(file)
    return {"format": "llmc"}


def table_of(lengths, **columns):
    edges = np.append(0, np.cumsum(lengths))
    return pa.table({name: pa.ListArray.from_arrays(edges, v) for name, v in columns.items()})


def write_arrow(folder, ids, lengths):
    """As `save_to_disk` does: files of up to 500 MB, and batches of 1,000 rows."""
    table = table_of(lengths, input_ids=ids.astype(np.int32))
    rows = -(-len(table) // (table.nbytes // 500_000_000 + 1))
    for start in range(0, len(table), rows):
        with pa.ipc.new_stream(folder / f"{start}.arrow", table.schema) as stream:
            stream.write_table(table.slice(start, rows), 1000)
    return {"ids": "input_ids"}


def write_parquet(folder, ids, lengths, **others):
    table = table_of(lengths, input_ids=ids.astype(np.int32), **others)
    pq.write_table(table, folder / "a.parquet", row_group_size=2000)
    return {"ids": "input_ids"}


def write_parquet_with_attention_mask(folder, ids, lengths):
    return write_parquet(folder, ids, lengths, attention_mask=np.ones(len(ids), np.int8))


WRITERS = [write_megatron, write_nanotron, write_olmo, write_llmc, write_arrow, write_parquet]
WRITERS += [write_parquet_with_attention_mask]


def cpu_seconds():
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def build(folder, recipe, keys, workers):
    (folder / "tokassets.yaml").write_text(json.dumps(recipe))
    graph = Graph(folder)
    with Runner(graph, graph.open_pool(workers)) as runner:
        runner.build("tokenizer/base")
        os.sync()  # so that it does not pay for writing its input
        wall, cpu = time.perf_counter(), cpu_seconds()
        for key in keys:
            runner.build(key)
        wall = time.perf_counter() - wall
    return graph, wall, cpu_seconds() - cpu


def documents(frozen, file, length, tokens):
    """Ids and lengths. The texts are cut to about `length` tokens, and each ends with EOS."""
    with file.open(encoding="utf-8") as lines:
        texts = [json.loads(line)["text"] for line in islice(lines, 500)]
    rows = vocabulary(frozen).encode_batch_fast(texts, add_special_tokens=False)
    ids, eos = (
        np.concatenate([row.ids for row in rows]).astype(frozen.dtype),
        frozen.specials["eos"],
    )
    lengths = np.random.default_rng(0).integers(2, 2 * length, tokens // length)
    ids = np.resize(ids[~np.isin(ids, [eos, frozen.specials["bos"]])], lengths.sum())
    ids[np.cumsum(lengths) - 1] = eos
    return ids, lengths


def measure(folder, recipe, write, ids, lengths, eos, workers):
    """The import's seconds and CPU seconds, and the seconds of the first `dedup`."""
    (data := folder / "data").mkdir()
    source = {"path": "data", "tokenizer": "base"} | write(data, ids, lengths)
    recipe = recipe | {
        "sources": {"old": source},
        "mixtures": {"all": {"sources": ["old"], "dedup": True}},
    }
    graph, wall, cpu = build(folder, recipe, ["raw/old", "tokens/base/old"], workers)
    shards = graph.stage("tokens/base/old").built().details.shards
    stored = (Shard.open(graph.store, shard).ids(0, shard.tokens) for shard in shards)
    total = int(ids.sum(dtype=np.int64)) - len(lengths) * eos
    assert sum(int(part.sum(dtype=np.int64)) for part in stored) == total
    assert sum(shard.tokens for shard in shards) == len(ids) - len(lengths)
    decoding = build(folder, recipe, ["mixture/all"], workers)[1]
    shutil.rmtree(data)
    for made in ("shards", "mixtures", "annotations"):
        shutil.rmtree(folder / "store" / made)
    return wall, cpu, decoding


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("texts", type=Path)
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--tokens", type=int, default=400, help="millions, in each format")
    parser.add_argument("--length", type=int, default=1000, help="of a document, on average")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--only", default="", help="the formats with this in their name")
    options = parser.parse_args()
    runs = {write: [] for write in WRITERS if options.only in write.__name__}
    with tempfile.TemporaryDirectory() as scratch:
        folder, recipe = Path(scratch), {"tokenizers": {"base": options.tokenizer}}
        graph, *_ = build(folder, recipe, [], options.workers)
        frozen = Frozen.of(graph.store, graph.stage("tokenizer/base").built())
        ids, lengths = documents(frozen, options.texts, options.length, options.tokens * 10**6)
        eos = frozen.specials["eos"]
        for write in [*runs] * options.runs:
            runs[write].append(measure(folder, recipe, write, ids, lengths, eos, options.workers))
    millions = len(ids) / 1e6
    print(f"{millions:.0f}M tokens; medians of {options.runs} runs\n")
    print("| Format | M a second | Slowest | Fastest | M a CPU second | `dedup`, s |")
    print("|---|--:|--:|--:|--:|--:|")
    for write, times in runs.items():
        (wall, cpu, decoding), walls = np.median(times, axis=0), [run[0] for run in times]
        rates = " | ".join(f"{millions / own:.0f}" for own in (wall, max(walls), min(walls), cpu))
        print(f"| {write.__name__.removeprefix('write_')} | {rates} | {decoding:.1f} |")


if __name__ == "__main__":
    main()
