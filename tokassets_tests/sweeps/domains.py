"""Domains with no letter in common, and a stand-in trainer whose losses follow a known law."""

import csv
import math
import random

LETTERS = {"web": "abcdefgh", "code": "01234567", "math": "STUVWXYZ"}
TINY_CONFIG = {"model_type": "llama", "hidden_size": 16, "intermediate_size": 32}
TINY_CONFIG |= {"num_hidden_layers": 1, "num_attention_heads": 2}


def write_domains(project, counts=(300, 100, 100)):
    for (name, letters), count in zip(LETTERS.items(), counts, strict=False):
        draw = random.Random(name)
        texts = ["".join(draw.choices(letters, k=draw.randint(15, 40))) for _ in range(count)]
        rows = [{"text": text, "n": n, "kind": "xy"[n % 2]} for n, text in enumerate(texts)]
        project.write_rows(f"{name}.jsonl", rows)


def sweep_recipe(project, general=None, mixtures=None, sections=None, **sweep):
    buckets = {name: {"weight": 1, "sources": name, "max_passes": 4} for name in LETTERS}
    first = {"buckets": buckets, "size": 12000, "holdout": {"each_bucket": 200}} | (general or {})
    project.write_recipe(
        sources={name: {"path": f"{name}.jsonl"} for name in LETTERS},
        mixtures={"general": first} | (mixtures or {}),
        sweeps={"mix": {"from": "general", "candidates": 12, "size": 3000} | sweep},
        **sections or {},
    )


def table_of(file):
    with open(file, newline="") as opened:
        return [*csv.DictReader(opened)]


def write_table(file, rows):
    with open(file, "w", newline="") as opened:
        writer = csv.DictWriter(opened, [*rows[0]])
        writer.writeheader()
        writer.writerows(rows)


def lawful_losses(project, key="run"):
    """Return a row for each candidate. Each domain's loss falls with its own share alone."""
    return [
        {key: row[key]} | {f"{name}_loss": 2 + math.exp(-3 * float(row[name])) for name in LETTERS}
        for row in table_of(project.path("sweep/mix") / "ratios.csv")
    ]
