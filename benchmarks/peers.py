"""What tokassets is measured against. `speed.py` runs each in a process of its own."""

import argparse
import json
import os
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from itertools import islice
from pathlib import Path

RANGE_BYTES = 16 << 20


def datatrove(data, out, tokenizer, workers):
    """`MegatronDocumentTokenizer` with its defaults, a task a file. It does not shuffle."""
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import MegatronDocumentTokenizer

    steps = [
        JsonlReader(str(data), glob_pattern="*.jsonl"),
        MegatronDocumentTokenizer(str(out), tokenizer_name_or_path=tokenizer, eos_token=None),
    ]
    tasks = len(list(data.glob("*.jsonl")))
    LocalPipelineExecutor(steps, tasks, workers, logging_dir=str(out / "logs")).run()


def datasets_map(data, out, tokenizer, workers):
    """To Arrow files. It neither shuffles nor writes Megatron's format."""
    from datasets import load_dataset
    from transformers import AutoTokenizer

    auto = AutoTokenizer.from_pretrained(tokenizer)
    files = sorted(map(str, data.glob("*.jsonl")))
    rows = load_dataset("json", data_files=files, split="train", cache_dir=str(out))

    def encode(batch):
        if "text" in batch:
            return auto(batch["text"], add_special_tokens=False, return_attention_mask=False)
        return {"input_ids": auto.apply_chat_template(batch["messages"])["input_ids"]}

    rows.map(encode, batched=True, num_proc=workers, remove_columns=rows.column_names)


@cache
def _engine(frozen):
    from fastokens._native import Tokenizer

    return Tokenizer.from_json_str(Path(frozen).read_text("utf-8"))


def _bare_range(frozen, out, task):
    import numpy as np
    import orjson

    file, start = task
    with file.open("rb", 1 << 20) as source, open(out / f"{file.name}.{start}", "wb") as target:
        if start:
            source.seek(start - 1)
            source.readline()
        lines = iter(source.readlines(max(1, start + RANGE_BYTES - source.tell())))
        while texts := [orjson.loads(line)["text"] for line in islice(lines, 128)]:
            ids, _ = _engine(frozen).encode_batch_flat(texts, add_special_tokens=False)
            target.write(np.frombuffer(ids, "<u4").astype("<u2"))
        target.flush()
        os.fsync(target.fileno())


def bare(data, out, tokenizer, workers):
    """Parse, encode with fastokens, write, sync: no hash, audit, index, shuffle or second copy."""
    os.environ["FASTOKENS_BPE_THREADS"] = "1"
    files = sorted(data.glob("*.jsonl"))
    tasks = [(file, at) for file in files for at in range(0, file.stat().st_size, RANGE_BYTES)]
    with ProcessPoolExecutor(workers) as pool:
        list(pool.map(partial(_bare_range, tokenizer, out), tasks))


def megatron_fast(data, out, tokenizer, workers):
    """The method of Megatron-LM's `preprocess_data_fast.py`, and a sync. It does not shuffle."""
    import awkward
    import gigatoken
    import numpy as np

    content = Path(tokenizer).read_text("utf-8")
    end = json.loads(content)["added_tokens"][0]["id"]
    engine, written = gigatoken.Tokenizer.from_json(content), 0
    with open(out / "train.bin", "wb") as tokens, open(out / "train.idx", "wb") as index:
        for file in sorted(data.glob("*.jsonl")):
            documents = engine.encode_files(gigatoken.JsonlFileSource([str(file)], field="text"))
            lengths = awkward.to_numpy(awkward.num(documents))
            ids = awkward.to_numpy(awkward.flatten(documents)).astype("<u2")
            tokens.write(np.insert(ids, lengths.cumsum(), end))
            index.write((lengths + 1).astype("<i4"))
            index.write(2 * (written + (lengths + 1).cumsum() - lengths - 1))
            written += len(ids) + len(lengths)
        for file in (tokens, index):
            file.flush()
            os.fsync(file.fileno())


def empty_dagster(data, out, tokenizer, workers):
    """A run of the graph of the recipe in `data`, with its checks, whose assets do nothing."""
    import dagster as dg

    from tokassets import build_definitions

    def hollow(real):
        @dg.asset(
            key=real.key,
            deps=next(iter(real.specs)).deps,
            partitions_def=real.partitions_def,
            backfill_policy=real.backfill_policy,
            check_specs=list(real.check_specs),
        )
        def nothing():
            passed = [dg.AssetCheckResult(check_name=s.name, passed=True) for s in real.check_specs]
            yield dg.MaterializeResult(check_results=passed)

        return nothing

    assets = build_definitions(data).assets
    last = max(len(a.partitions_def.get_partition_keys()) for a in assets if a.partitions_def) - 1
    tag = "dagster/asset_partition_range"
    os.environ["DAGSTER_HOME"] = str(data / ".tokassets")
    dg.materialize(
        [hollow(asset) for asset in assets],
        instance=dg.DagsterInstance.get(),
        tags={f"{tag}_start": "0", f"{tag}_end": str(last)},
        run_config={"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}},
    )


PEERS = {
    peer.__name__: peer for peer in (datatrove, datasets_map, bare, megatron_fast, empty_dagster)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("tokenizer")
    parser.add_argument("workers", type=int)
    arguments = vars(parser.parse_args())
    PEERS[arguments.pop("peer")](**arguments)
