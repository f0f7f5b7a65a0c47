"""A project that uses every feature, from seeded inputs, and the digests of what it builds."""

import csv
import gzip
import hashlib
import json
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import tokassets
from tokassets_tests.kit import EOS, chat, texts

QUESTION = "Which river runs through the old town of Tarnow and feeds its three stone mills?"
FIM = ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"]


def _pages(seed, count):
    rng = random.Random(seed)
    return [
        {
            "text": text,
            "lang": rng.choice(["en", "en", "de", "fr"]),
            "score": round(rng.random(), 2),
            "url": f"https://www.site{rng.randrange(9)}.org/{number}",
        }
        for number, text in enumerate(texts(seed, count, 10, 300))
    ]


def _write_texts(project):
    pages = _pages(1, 150)
    pages[11]["text"] += QUESTION
    project.write_rows("web/a.jsonl", pages[:90] + pages[3:9])
    lines = "".join(json.dumps(page) + "\n" for page in pages[80:])
    (project.folder / "web/b.jsonl.gz").write_bytes(gzip.compress(lines.encode(), mtime=0))
    pq.write_table(pa.Table.from_pylist(_pages(2, 70)), project.folder / "wiki.parquet", 20)
    table = pa.Table.from_pylist(_pages(3, 30))
    with pa.ipc.new_file(project.folder / "news.arrow", table.schema) as file:
        file.write_table(table)
    for name, separator, seed in (("forum.csv", ";", 4), ("mail.tsv", "\t", 5)):
        with open(project.folder / name, "w", newline="") as file:
            writer = csv.DictWriter(file, [*pages[0]], delimiter=separator)
            writer.writeheader()
            writer.writerows(_pages(seed, 30))
    (project.folder / "items.json").write_text(json.dumps({"data": _pages(6, 20)}, indent=1))
    (project.folder / "lines.txt").write_text("\n".join(f"line {n}" for n in range(20)))
    for number, text in enumerate(texts(7, 12)):
        (project.folder / "books").mkdir(exist_ok=True)
        (project.folder / f"books/{number}.md").write_text(text)
    for lang in ("en", "de"):
        project.write_rows(f"hive/lang={lang}/0.jsonl", texts(lang, 10))
    project.write_rows("quiz.jsonl", [QUESTION])
    project.write_rows("held.jsonl", [page["text"] for page in pages[20:30]])
    (project.folder / "sites.txt").write_text("site3.org\nsite4.org\n")
    (project.folder / "weights.csv").write_text("lang,weight\nen,2\nde,1\nfr,0\n")
    traced = [{"source": "web", "file": "a.jsonl", "row": row} for row in (1, 40)]
    (project.folder / "traced.json").write_text(json.dumps(traced))


def _write_other_kinds(project):
    asked = texts(8, 25, 5, 30) * 2
    replies = zip(asked, texts(9, 50, 5, 40), texts(10, 50, 5, 40), strict=True)
    rows = [
        chat(ask, good, bad, ask) | {"prompt": ask, "chosen": good, "rejected": bad}
        for ask, good, bad in replies
    ]
    project.write_rows("talk.jsonl", rows)
    project.write_rows("asked.jsonl", [chat(ask, "yes") for ask in asked[:5]])
    documents = [[*page["text"].encode()] for page in _pages(1, 25)]
    masked = [{"ids": ids, "labels": [-100] * 3 + ids[3:]} for ids in documents]
    project.write_rows("masked.jsonl", masked)
    flat = np.array([id_ for ids in documents for id_ in (*ids, EOS)], "<u2")
    flat.tofile(project.folder / "old.npy")


SOURCES = {
    "web": {"path": "web"},
    "wiki": {"path": "wiki.parquet"},
    "news": {"path": "news.arrow"},
    "forum": {"path": "forum.csv"},
    "mail": {"path": "mail.tsv"},
    "items": {"path": "items.json", "rows": "data"},
    "lines": {"path": "lines.txt", "format": "lines"},
    "books": {"path": "books", "format": "files"},
    "hive": {"path": "hive", "keep": {"lang": "en"}},
    "printed": {"path": "wiki.parquet", "template": "{{ lang }}: {{ text }}"},
    "sifted": {
        "path": "web",
        "keep": {"score": {"min": 0.3}, "lang": ["en", "de"]},
        "drop": {"url": {"file": "sites.txt", "match": "domain"}},
    },
    "limited": {"path": "books", "format": "files", "limit": {"bytes": 500}},
    "code": {"path": "web", "fim": {"seed": 3}},
    "quiz": {"path": "quiz.jsonl"},
    "held": {"path": "held.jsonl"},
    "talk": {"path": "talk.jsonl", "chat": "messages"},
    "last": {"path": "talk.jsonl", "chat": "messages", "train_on": "last"},
    "asked": {"path": "asked.jsonl", "chat": "messages"},
    "prompts": {"path": "talk.jsonl", "chat": "prompt", "train_on": "none"},
    "completed": {"path": "talk.jsonl", "prompt": "{{ prompt }}", "completion": "{{ chosen }}"},
    "pairs": {"path": "talk.jsonl", "pair": {"prompt": "prompt", "as_turns": True}},
    "masked": {"path": "masked.jsonl", "ids": "ids", "tokenizer": "bytes"},
    "old": {"path": "old.npy", "format": "olmo", "tokenizer": "bytes"},
}
_TWO = {
    "web": {"weight": 3, "sources": ["web"], "max_passes": 4},
    "wiki": {"weight": 1, "sources": ["wiki", "news"], "max_passes": 4},
}
_BY_LANG = {"weight": 1, "sources": ["web", "forum"], "by": "lang"}
MIXTURES = {
    "formats": {
        "sources": [*SOURCES][: [*SOURCES].index("code")],
        "shuffle": False,
        "begin_document": "bos",
    },
    "weighted": {"buckets": _TWO, "size": 12_000, "holdout": 1500, "seed": 5},
    "repeated": {"buckets": _TWO, "size": 70_000, "align": 64, "holdout": "weighted"},
    "counted": {"buckets": _TWO, "unit": "documents", "holdout": {"each_bucket": 4}},
    "simulated": {"buckets": _TWO, "size": 6000, "simulate": 60_000},
    "passes": {"buckets": {"web": {"passes": 1.5, "sources": ["web"]}}},
    "shared": {
        "buckets": {name: {"weight": 1, "sources": [name]} for name in ("web", "lines", "wiki")},
        "size": 9000,
        "when_short": "share",
    },
    "filtered": {
        "sources": ["web", "wiki", "forum"],
        "min_tokens": 20,
        "max_tokens": 280,
        "keep": {"score": {"above": 0.1}},
        "drop": {
            "url": {"file": "sites.txt", "match": "domain"},
            "documents": {"file": "traced.json"},
        },
        "exclude": ["held", "weighted/validation"],
        "dedup": True,
        "holdout": 800,
    },
    "clean": {"sources": ["web"], "decontaminate": ["quiz"]},
    "banded": {
        "buckets": {
            "best": {"weight": 1, "sources": ["web"], "keep": {"score": {"top": 0.2}}},
            "short": {"weight": 1, "sources": ["web"], "max_tokens": 150},
            "news": {"weight": 1, "sources": ["news"], "drop": {"lang": "fr"}, "min_tokens": 30},
        }
    },
    "tempered": {"buckets": {"all": _BY_LANG | {"alpha": 0.5}}, "holdout": 900},
    "listed": {"buckets": {"all": _BY_LANG | {"weights": {"file": "weights.csv"}}}},
    "second": {"buckets": _TWO, "after": "weighted", "size": 30_000},
    "third": {"buckets": _TWO, "after": "second", "size": 9000},
    "resumed": {"buckets": _TWO, "after": {"build": "packed/concat", "rows": 70}, "size": 9000},
    "skipping": {
        "buckets": _TWO,
        "after": {"build": "packed/concat", "rows": 70, "partly_read": "skip"},
        "size": 9000,
    },
    "infilled": {"sources": ["code"], "tokenizer": "fim"},
    "tuning": {"sources": ["talk", "last", "completed", "masked"], "unit": "trained_tokens"},
    "by_prompt": {
        "sources": ["talk"],
        "match": "prompt",
        "dedup": True,
        "exclude": ["asked"],
        "holdout": 400,
    },
    "prompts": {"sources": ["prompts"]},
    "pairs": {"sources": ["pairs"], "dedup": True},
    "masked": {"sources": ["masked"]},
    "imported": {"sources": ["old", "web"], "dedup": True, "holdout": 500},
}
PACKINGS = {
    "concat": {"from": "weighted", "seq_len": 64, "epochs": 2},
    "begun": {"from": "weighted", "seq_len": 64, "begin_block": "bos"},
    "stratified": {"from": "weighted", "seq_len": 64, "method": "stratified"},
    "single": {"from": "weighted", "seq_len": 64, "method": "single"},
    "split": {"from": "weighted", "seq_len": 128, "method": "whole", "overlong": "split"},
    "binned": {"from": "tuning", "seq_len": 320, "pad_multiple": 8, "overlong": "truncate"},
    "by_mask": {"from": "masked", "seq_len": 320},
}
EXPORTS = {
    **{
        format: {"from": "weighted", "format": format}
        for format in ("megatron", "olmo", "nanotron", "llmc", "jsonl", "huggingface", "rows")
    },
    **{format: {"from": "concat", "format": format} for format in ("mds", "litdata")},
    **{format: {"from": "binned", "format": format} for format in ("axolotl", "megatron_sft")},
    "wide": {"from": "resumed", "format": "megatron", "dtype": "int32"},
    "masks": {"from": "tuning", "format": "olmo"},
    **{
        layout: {"from": "pairs", "format": "huggingface", "layout": layout}
        for layout in ("dpo", "reward", "labels")
    },
}


def fill(project):
    _write_texts(project)
    _write_other_kinds(project)
    project.write_recipe(
        partitions=2,
        tokenizers={"bytes": "./bytes", "fim": {"path": "./bytes", "add_tokens": FIM}},
        sources=SOURCES,
        mixtures={name: {"tokenizer": "bytes"} | given for name, given in MIXTURES.items()},
        packings=PACKINGS,
        exports=EXPORTS,
    )


def _digest(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _content(file):
    """Return what a data file holds, in a form that no version of a compressor changes."""
    if file.suffix == ".parquet":
        return pq.read_table(file).to_pylist()
    data = file.read_bytes()
    return (gzip.decompress(data) if file.suffix == ".gz" else data).hex()


def digests_of(project):
    """Return the digests of every index and export, and what each mixture left out."""
    found = {}
    for key in (*(f"mixture/{n}" for n in MIXTURES), *(f"packed/{n}" for n in PACKINGS)):
        splits = tokassets.open_dataset(project.recipe, key).splits
        rows = {split: project.rows(key, split) for split in splits}
        found[key] = _digest(rows | {"next epoch": project.rows(key, epoch=1)})
        ledger = json.loads((project.path(key) / "manifest.json").read_text())["ledger"]
        found[f"{key} dropped"] = {why: [*n.values()] for why, n in ledger["dropped"].items()}
    for name, export in EXPORTS.items():
        folder = project.path(key := f"{export['format']}/{name}")
        parts = json.loads((folder / "manifest.json").read_text())["details"]["parts"]
        found[key] = _digest({n: _content(folder / n) for part in parts for n in part["files"]})
    return found
