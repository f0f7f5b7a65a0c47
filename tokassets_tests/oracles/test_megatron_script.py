"""The bytes of Megatron's own `preprocess_data.py`, by their recorded hashes."""

import hashlib
import json
from pathlib import Path

import pytest

DATA = Path(__file__).parent / "data"
CASES = json.loads((DATA / "megatron_sample_hashes.json").read_text())["cases"]


@pytest.mark.slow
@pytest.mark.parametrize("tokenizer", dict.fromkeys(case["tokenizer"] for case in CASES))
def test_bin_and_idx_are_those_of_megatrons_script(project, tokenizer):
    cases = {"eod" if c["append_eod"] else "bare": c for c in CASES if c["tokenizer"] == tokenizer}
    mixture = {"sources": ["sample"], "shuffle": False, "begin_document": None}
    project.write_recipe(
        tokenizers={"published": tokenizer},
        sources={"sample": {"path": str(DATA / "megatron_sample.jsonl")}},
        mixtures={"eod": mixture, "bare": mixture | {"end_document": None}},
        exports={name: {"from": name, "format": "megatron"} for name in ("eod", "bare")},
    )
    outcomes = project.build()
    for name in ("eod", "bare"):
        assert outcomes[f"megatron/{name}"].manifest.settings.dtype == cases[name]["dtype"]
        for suffix in ("bin", "idx"):
            content = (project.path(f"megatron/{name}") / f"train_00000.{suffix}").read_bytes()
            assert hashlib.sha256(content).hexdigest() == cases[name][f"{suffix}_sha256"]
