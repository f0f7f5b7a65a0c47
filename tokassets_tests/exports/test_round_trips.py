"""An export that is imported and exported again is the same bytes."""

import random

import pytest

from tokassets_tests.exports.trainers import widen, write_small
from tokassets_tests.kit import Project, chat

pytestmark = pytest.mark.slow
TEXT, MASKED = ["megatron", "olmo", "nanotron", "llmc", "huggingface"], ["olmo", "huggingface"]


def random_text(rng):
    return "".join(rng.choices("aab \n\té中😀</s>", k=rng.choice([1, 2, 30, 400]))) + "a"


def data_files(project, key):
    parts = project.graph().stage(key).built().details.parts
    return [(project.path(key) / name).read_bytes() for part in parts for name in part.files]


@pytest.fixture(scope="module")
def wide_template(template, tmp_path_factory):
    project = Project.from_template(template, tmp_path_factory.mktemp("wide") / "project")
    widen(project.folder / "bytes")
    project.build()
    return project.folder


@pytest.mark.parametrize("seed", range(8))
def test_export_import_export(template, wide_template, tmp_path, monkeypatch, seed):
    """The seeds cover both widths, with text and with chats; the rest is drawn."""
    rng, is_wide, is_masked = random.Random(seed), seed % 2, seed // 2 % 2
    project = Project.from_template(wide_template if is_wide else template, tmp_path / "project")
    write_small(monkeypatch)
    rows = [random_text(rng) for _ in range(rng.randint(1, 60))]
    project.write_rows("web.jsonl", rows + rng.choices(rows, k=3))
    turns = [[random_text(rng) for _ in range(rng.choice([2, 4, 6]))] for _ in range(20)]
    project.write_rows("talk.jsonl", [chat(*own) for own in turns])
    sources = {"web": {"path": "web.jsonl"}, "talk": {"path": "talk.jsonl", "chat": "messages"}}
    chosen = rng.choice([["talk"], ["talk", "web"]]) if is_masked else ["web"]
    formats = MASKED if is_masked else TEXT

    mixtures, exports, markers = {}, {}, {}
    for format in formats:
        markers[format] = {"begin_document": rng.choice(["bos", None]), "end_document": "eos"}
        if format == "llmc":
            markers[format] = {"begin_document": rng.choice(["bos", "eos"]), "end_document": None}
        if chosen == ["talk"]:
            markers[format] = {}
        mixtures[format] = {"sources": chosen, "seed": rng.randrange(100)} | markers[format]
        exports[format] = {"from": format, "format": format}
        if format != "huggingface":
            exports[format]["dtype"] = rng.choice(["auto", "int32"])
    recipe = {"sources": sources, "mixtures": mixtures, "exports": exports}
    recipe["tokenizers"] = {"bytes": {"path": "./bytes", "special_tokens_in_text": "parse"}}
    project.write_recipe(**recipe)
    project.build(*(f"{format}/{format}" for format in formats))

    for format in formats:
        how = {"ids": "input_ids"} if format == "huggingface" else {"format": format}
        path = project.path(f"{format}/{format}") / ("data" if "ids" in how else "")
        sources[format] = {"path": str(path), "tokenizer": "bytes"} | how
        if format == "llmc":
            sources[format]["begin_document"] = markers[format]["begin_document"]
        again = {"sources": [format], "shuffle": False} | ({} if is_masked else markers[format])
        mixtures[f"{format}_again"] = again
        exports[f"{format}_again"] = exports[format] | {"from": f"{format}_again"}
    project.write_recipe(**recipe)
    project.build(*(f"{format}/{format}_again" for format in formats))
    for format in formats:
        first = data_files(project, f"{format}/{format}")
        assert data_files(project, f"{format}/{format}_again") == first != [], format
        assert ("labels" in project.rows(f"mixture/{format}_again")[0]) == is_masked
