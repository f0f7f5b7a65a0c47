"""A recipe with every kind of stage, and a use of every command."""

import json

from tokassets_tests.kit import texts

PAGES = [{"text": t, "n": n, "lang": "ab"[n % 2]} for n, t in enumerate(texts(1, 60, 60, 90))]
NEAR_COPY = {"text": f"{PAGES[30]['text']}!", "n": 60, "lang": "a"}
MODELS = {
    "models": {"base": {"path": "base"}},
    "evaluations": {"held": {"models": ["base"], "text": "quiz"}},
}
# The words after each command. `ui` serves the definitions, which the tests load themselves.
COMMANDS = {
    "init": ["{root}/web.jsonl", "--tokenizer", "{folder}/bytes"],
    "build": ["--like", "megatron/train@run", "--json"],
    "path": ["megatron/train", "--run", "job"],
    "log": ["megatron/train", "--json"],
    "report": ["mixture/second", "--by", "lang", "--out", "{folder}/report.html", "--json"],
    "status": ["--json"],
    "plan": ["--json"],
    "show": ["packed/blocks", "1", "--json"],
    "trace": ["megatron/train", "1", "--raw", "--json"],
    "sample": ["mixture/first", "--where", "edu.score: {{min: 5}}", "--json"],
    "pin": ["mixture/second", "next", "--json"],
    "diff": ["megatron/train@run", "{export}", "--json"],
    "find": ["megatron/train", PAGES[20]["text"], "--json"],
    "overlaps": ["megatron/train", "--json"],
    "verify": ["megatron/train", "--json"],
    "gc": ["--yes", "--exports", "--older-than", "0", "--json"],
}
_VARYING = {
    "seconds",
    "seconds_to_tokenize",
    "run_id",
    "pinned",
    "time",
    "path",
    "command",
    "bytes",
}


def write_inputs(project):
    project.write_rows("data/web.jsonl", [*PAGES, NEAR_COPY])
    project.write_rows("data/quiz.jsonl", [PAGES[7]["text"]])
    project.write_rows("data/old.jsonl", [{"ids": [*PAGES[n]["text"].encode()]} for n in (1, 2)])
    project.write_rows("data/scores.jsonl", [{"n": n, "score": n % 9} for n in range(61)])
    (project.folder / "data/gone.txt").write_text("3\n")


def every_kind(root="data", seed=0):
    """All kinds but those of `MODELS`, which are slow to start."""
    buckets = {"all": {"weight": 1, "sources": ["web"], "by": "lang", "max_passes": 3}}
    first = {"buckets": buckets, "size": 3000, "holdout": 200, "seed": seed, "exclude": ["old"]}
    first |= {"decontaminate": ["quiz"], "drop": {"n": {"file": f"{root}/gone.txt"}}}
    first |= {"dedup": {"near": 0.8, "prefer": "edu.score"}, "keep": {"measured.copies": [1, 2]}}
    scores = {"edu": {"path": f"{root}/scores.jsonl", "key": "n"}}
    after = {"build": "packed/blocks", "rows": 9}
    return {
        "compute": {"workers": 1},
        "sources": {
            "web": {"path": f"{root}/web.jsonl", "fields": scores},
            "quiz": {"path": f"{root}/quiz.jsonl"},
            "old": {"path": f"{root}/old.jsonl", "ids": "ids", "tokenizer": "bytes"},
        },
        "mixtures": {
            "first": first,
            "second": {"sources": ["web"], "after": after, "accept": ["replanning"]},
        },
        "sweeps": {"mix": {"from": "first", "candidates": 2, "size": 1500}},
        "packings": {
            "blocks": {"from": "first", "seq_len": 64},
            "tried": {"from": "mix", "seq_len": 64},
        },
        "exports": {
            "train": {"from": "first", "format": "megatron"},
            "runs": {"from": "tried", "format": "jsonl"},
        },
    }


def with_a_history(project, root="data", **where):
    """Build it, and leave a pin and some garbage."""
    for seed in (1, 0):
        project.write_recipe(**every_kind(root, seed), **where)
        project.build()
    project.command("pin", "megatron/train", "run")


def words_of(command, project, root="data"):
    if "://" not in root:
        root = project.folder / root
    places = {"root": root, "folder": project.folder, "export": project.path("megatron/train")}
    recipe = project.folder / "new.yaml" if command == "init" else project.recipe
    return [command, *(word.format(**places) for word in COMMANDS[command]), "-r", str(recipe)]


def answer_of(words):
    """Run a command. Return what it says, apart from times and places."""
    from typer.testing import CliRunner

    from tokassets.commands.app import app

    result = CliRunner().invoke(app, words, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    if "--json" not in words:
        return (
            result.stdout.strip().rpartition("/")[2]
            if words[0] == "path"
            else "web" in result.stdout
        )
    return json.loads(
        result.stdout, object_hook=lambda entry: {k: entry[k] for k in entry.keys() - _VARYING}
    )


def results_of(project, outcomes):
    """Return all that a user takes from a build, apart from its provenance."""
    export = outcomes["megatron/train"].manifest
    return {
        "export": [export.files[name] for part in export.details.parts for name in part.files],
        "rows": [project.ids(key) for key in ("mixture/second", "packed/blocks", "sweep/mix/1")],
        "candidates": outcomes["sweep/mix"].manifest.files["ratios.csv"],
        "ledgers": {key: outcome.manifest.ledger for key, outcome in outcomes.items()},
        "weights": outcomes["model/base"].manifest.files["model.safetensors"],
        "scores": outcomes["evaluation/held"].manifest.details.models,
    }
