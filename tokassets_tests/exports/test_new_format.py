"""A format is one class, and gets everything else."""

import re
from typing import Literal

import numpy as np
import pytest

from tokassets.base.errors import RecipeError
from tokassets.commands.verify import verify_key
from tokassets.compute.pool import InlinePool
from tokassets.exports.format import FORMATS, Export, ExportFormat
from tokassets.reading.stream import Column
from tokassets_tests.kit import EOS, SHORTEST, built_keys, chat, run_in_dagster, texts


@pytest.fixture
def toy():
    class Toy(ExportFormat):
        """A row a line, its ids in decimal."""

        name = "toy"

        class settings_type(Export):
            between: Literal[" ", ","] = " "

        def file_names(self, part):
            return [f"{part.stem}.txt"]

        def write(self, windows, paths):
            ids = (window["input_ids"] for window in windows)
            rows = (row for column in ids for row in np.split(column.values, column.bounds[1:-1]))
            between = self.export.options.get("between", " ")
            paths[0].write_text("".join(between.join(map(str, row)) + "\n" for row in rows))

        def read(self, paths):
            for line in paths[0].read_text().splitlines():
                ids = np.array(re.split("[ ,]", line), dtype=int)
                yield {"input_ids": Column(ids, np.array([0, len(ids)]))}

    yield Toy
    del FORMATS["toy"]


def write(project, sources=SHORTEST["sources"], **settings):
    exports = {"out": {"from": "all", "format": "toy"} | settings}
    project.write_recipe(**SHORTEST | {"sources": sources, "exports": exports})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"between": ";"}, r"line \d+: exports\.out\.between: should be ' ' or ','"),
        ({"betwen": ","}, "the nearest is `between`"),
        ({"format": "jsonl", "between": ","}, "unknown key"),
        ({"format": "tyo"}, "should be one of .*'toy'"),
        ({"dtype": "uint16"}, "`dtype` needs .*`format: megatron`"),
        ({"push_to": "me/set"}, "`push_to` needs `format: huggingface`"),
        ({"from": "none"}, "there is no mixture or packing 'none'"),
    ],
)
def test_its_settings_are_validated(project, toy, settings, message):
    write(project, **settings)
    with pytest.raises(RecipeError, match=message):
        project.graph()


def test_it_drops_a_mask_only_when_told(project, toy):
    project.write_rows("talk.jsonl", [chat("q", "a")])
    sources = {"web": {"path": "talk.jsonl", "chat": "messages"}}
    write(project, sources)
    with pytest.raises(RecipeError, match="toy files have no loss mask"):
        project.graph()
    write(project, sources, drop_mask=True)
    assert project.build()["toy/out"].manifest.details.columns == ["input_ids"]


def test_it_is_traced_verified_and_collected(project, toy):
    project.write_rows("data/a.jsonl", ["ab"])
    write(project)
    project.build()
    first = project.path("toy/out")
    assert (first / "train_00000.txt").read_text() == f"97 98 {EOS}\n"
    assert project.json("trace", "toy/out", 0, "--raw")[0]["raw"] == {"text": "ab"}
    assert verify_key(project.graph(), "toy/out", InlinePool()).problems == []

    write(project, between=",")
    assert built_keys(project.build()) == ["toy/out"]
    project.command("gc", "--older-than", 0, "--yes", "--exports")
    assert not first.exists()
    (project.path("toy/out") / "train_00000.txt").write_text("97,98,999\n")
    problems = verify_key(project.graph(), "toy/out", InlinePool()).problems
    assert [found.problem for found in problems] == [
        "its SHA-256 is not the manifest's",
        "row 0 has an id out of range",
    ]


@pytest.mark.slow
def test_it_gets_the_asset_checks(project, toy, monkeypatch):
    project.write_rows("data/a.jsonl", texts(1, 5))
    write(project)
    checks = run_in_dagster(project, "toy/out").checks
    assert checks["toy/out", "ledger_balances"] and checks["toy/out", "ids_within_vocabulary"]
    monkeypatch.setattr(toy, "write", lambda self, windows, paths: paths[0].touch())
    write(project, between=",")
    assert run_in_dagster(project, "toy/out").checks["toy/out", "ledger_balances"] is False
