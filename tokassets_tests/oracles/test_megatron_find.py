"""`find` names the steps whose samples megatron-core fills with the text."""

import random

import pytest

from tokassets.commands.find import TrainingRun, find
from tokassets.compute.pool import InlinePool
from tokassets_tests.kit import SHORTEST
from tokassets_tests.oracles.test_megatron_core import build, group, tokens_of  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.mark.parametrize(("files", "packed"), [(1, False), (3, False), (2, True)])
def test_steps_are_those_that_read_any_of_its_tokens(project, group, tmp_path, files, packed):  # noqa: F811
    """Each sought text has bytes that are nowhere else, and the run makes several epochs."""
    rng, sought = random.Random(files), ["ABCDEF", "GHIJKLMNOP", "QRS", "T", "UVWXYZ", "0123456789"]
    texts = ["." * rng.randrange(40) + text + "." * rng.randrange(9) for text in sought * 3]
    project.write_rows("data/a.jsonl", texts)
    exports = {"train": {"from": "p" if packed else "all", "format": "megatron"}}
    packings = {"p": {"from": "all", "seq_len": 10, "epochs": 2}} if packed else {}
    project.write_recipe(**SHORTEST | {"exports": exports}, packings=packings, partitions=files)
    project.build()
    prefixes = [
        file.with_suffix("") for file in sorted(project.path("megatron/train").glob("*.bin"))
    ]
    blend = [word for prefix in prefixes for word in ([1, prefix] if files > 1 else [prefix])]
    train = build(blend, tmp_path / "cache", sizes=(200, 0, 0), length=8)[0]
    samples = [set(tokens_of(train[n])) for n in range(len(train))]
    project.write_rows("data/b.jsonl", ["The cache is of the build before this row."])
    project.build()
    for text in sought:
        run = TrainingRun(tmp_path / "cache", 2)
        found = find(
            project.graph(), InlinePool(), "megatron/train", text, exact=True, run=run
        ).found
        steps = {step for one in found for step in one.steps}
        assert steps == {n // 2 for n, ids in enumerate(samples) if ids & {*text.encode()}} != set()
