"""Two projects on one store, under seeded edits, moves, losses and collections.

Every build must give what a clean build gives, and `path` must never give anything else.
"""

import random
import shutil
from contextlib import suppress

import pytest

from tokassets.base.errors import DataError
from tokassets.commands.gc import collect
from tokassets.commands.verify import verify_key
from tokassets.compute.pool import InlinePool
from tokassets.recipe.freshness import freshness
from tokassets_tests.kit import Project, texts
from tokassets_tests.operations.rig import data_of

KEYS = ("megatron/train", "jsonl/blocks")
CHOICES = {"weight": [1, 3], "seed": [0, 1], "seq_len": [16, 24], "license": [None, "MIT"]}
LOSABLE = [
    "shards/*/*",
    "mixtures/*/*",
    "packings/*/*",
    "tokens/*/*",
    "raw/*/*",
    "exports/*/*/*",
    "receipts/*/*",
    "refs/*/*/*/*.json",
]


def fill(project, files, settings, **top):
    shutil.rmtree(project.folder / "data", ignore_errors=True)
    for name, seed in files.items():
        project.write_rows(f"data/{name}.jsonl", texts(seed, 6, 5, 60))
    buckets = {
        "a": {"weight": settings["weight"], "sources": ["a"]},
        "b": {"weight": 1, "sources": ["b"]},
    }
    project.write_recipe(
        sources={n: {"path": f"data/{n}*", "license": settings["license"]} for n in "ab"},
        mixtures={"all": {"buckets": buckets, "seed": settings["seed"], "accept": "missed_target"}},
        packings={"blocks": {"from": "all", "seq_len": settings["seq_len"]}},
        exports={
            "train": {"from": "all", "format": "megatron"},
            "blocks": {"from": "blocks", "format": "jsonl"},
        },
        **top,
    )


def served(project):
    return [data_of(project, key) for key in KEYS], project.ids("packed/blocks")


class Member:
    """A project, and what the store owes it."""

    def __init__(self, project, top):
        self.project, self.top = project, top
        self.files = {"a0": 0, "b0": 1}
        self.settings = {name: values[0] for name, values in CHOICES.items()}
        self.ever = []  # all that it was rightly served
        self.owed = None  # its last build, while nothing excuses its absence

    def write(self):
        fill(self.project, self.files, self.settings, **self.top)


class Machine:
    def __init__(self, template, folder, seed):
        self.template, self.folder, self.rng = template, folder, random.Random(seed)
        self.store = shutil.copytree(template / "store", folder / "store")
        self.clean = {}
        self.members = []
        for name in "ab":
            project = Project.from_template(template, folder / name)
            shutil.rmtree(project.folder / "store")
            (project.folder / "store").symlink_to(self.store)
            self.members.append(Member(project, {"name": name} if self.rng.random() < 0.3 else {}))
            self.members[-1].write()

    def edit_data(self, member):
        name = self.rng.choice(["a0", "a1", "b0", "b1"])
        if name.endswith("0") or member.files.pop(name, None) is None:
            member.files[name] = self.rng.randrange(4)
        member.write()

    def edit_recipe(self, member):
        name = self.rng.choice(list(CHOICES))
        member.settings[name] = self.rng.choice(CHOICES[name])
        member.owed = None
        member.write()

    def move(self, member):
        place = self.folder / f"moved-{self.rng.getrandbits(40)}"
        member.project = Project(member.project.folder.rename(place))
        member.owed = member.owed if member.top else None

    def lose_a_file(self, member):
        files = sorted(file for file in self.store.glob(self.rng.choice(LOSABLE)) if file.is_file())
        for file in self.rng.sample(files, min(2, len(files))):
            file.unlink()
        for other in self.members:
            other.owed = None

    def collect(self, member):
        with suppress(DataError):  # it refuses if a table that it needs was lost
            collect(member.project.graph(), delete=True, days=0, products=self.rng.random() < 0.7)

    def build(self, member):
        state = repr((sorted(member.files.items()), member.settings))
        if state not in self.clean:
            project = Project.from_template(self.template, self.folder / f"clean-{len(self.clean)}")
            fill(project, member.files, member.settings)
            project.build()
            self.clean[state] = served(project)
        member.project.build()
        member.owed = self.clean[state]
        member.ever.append(member.owed)
        graph = member.project.graph()
        assert {found.state for found in freshness(graph).values()} == {"fresh"}

    def check(self, member):
        if member.owed:
            assert served(member.project) == member.owed
            graph = member.project.graph()
            for key in KEYS:
                assert verify_key(graph, key, InlinePool()).problems == []
                assert (
                    graph.stages[key].built().settings.sources["a"].license
                    == member.settings["license"]
                )
                assert member.project.json("trace", key, 0)
        for place, key in enumerate(KEYS):
            with suppress(DataError):
                assert data_of(member.project, key) in [
                    exports[place] for exports, _ in member.ever
                ]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_every_build_equals_a_clean_one(template, tmp_path, seed):
    machine = Machine(template, tmp_path, seed)
    steps = ["build"] * 4 + ["edit_data", "edit_recipe", "collect"] * 2 + ["move", "lose_a_file"]
    for _ in range(40):
        step, member = machine.rng.choice(steps), machine.rng.choice(machine.members)
        print(step, machine.members.index(member))
        getattr(machine, step)(member)
        for other in machine.members:
            machine.check(other)
