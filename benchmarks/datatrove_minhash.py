"""Runs datatrove's MinHash on a folder, for `near_copies.py`. It needs no tokassets."""

import sys
from pathlib import Path


def datatrove(folder):
    """Run its four steps with their defaults, in its own environment."""
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.dedup import minhash
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.writers import JsonlWriter

    out, config = folder / "datatrove", minhash.MinhashConfig()
    signatures, buckets, ids = (str(out / name) for name in ("signatures", "buckets", "ids"))
    reader = JsonlReader(str(folder), glob_pattern="[ab]/*.jsonl")
    removed = JsonlWriter(str(out / "removed"), compression=None)
    steps = [
        ([reader, minhash.MinhashDedupSignature(signatures, config)], 1),
        ([minhash.MinhashDedupBuckets(signatures, buckets, config=config)], config.num_buckets),
        ([minhash.MinhashDedupCluster(buckets, ids, config)], 1),
        ([reader, minhash.MinhashDedupFilter(ids, removed)], 1),
    ]
    for number, (pipeline, tasks) in enumerate(steps):
        LocalPipelineExecutor(pipeline, tasks, 1, logging_dir=str(out / f"log{number}")).run()


if __name__ == "__main__":
    datatrove(Path(sys.argv[1]))
