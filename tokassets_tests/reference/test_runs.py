"""Random histories of one run: training, new files, takedowns, edits, `gc` and a colleague."""

import os
import random
import shutil
from contextlib import suppress
from itertools import count

import pytest

import tokassets
from tokassets_tests.kit import Project
from tokassets_tests.reference.run_model import MAX_PASSES, Run

WORDS = 3000
END = WORDS + 1
HISTORIES = int(os.environ.get("TOKASSETS_MODEL_EXAMPLES", 8))


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    from tokenizers import Tokenizer, models, pre_tokenizers

    names = [*(f"w{n}" for n in range(WORDS)), "?"]
    tokenizer = Tokenizer(models.WordLevel({name: n for n, name in enumerate(names)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["</s>"])
    project = Project(tmp_path_factory.mktemp("words"))
    tokenizer.save(str(project.folder / "words.json"))
    project.write_recipe(tokenizers={"words": "./words.json"})
    project.build()
    shutil.rmtree(project.folder / "store/refs")
    return project.folder


def tokens_of(rows):
    return [token for row in rows for token in row["input_ids"].tolist() if token != END]


class Lab:
    """A project, and the things that people do to it."""

    def __init__(self, project, rng):
        self.project, self.rng, self.run = project, rng, Run()
        self.rows, self.built_rows, self.listed = [], [], ["none"]
        self.unused_words, self.files = iter(range(WORDS)), count()
        self.launched = {}  # by key, the tokens that `--run` gave
        ban = {"drop": {"url": {"file": "gone.txt"}}, "end_document": "</s>"}
        self.mixtures = {"s0": self.stage() | ban | {"holdout": 40, "dedup": True}}
        for _ in range(2):
            self.add_a_file()

    def stage(self):
        bucket = {"weight": 1, "sources": "web", "max_passes": MAX_PASSES}
        size, seed = self.rng.randint(200, 400), self.rng.randrange(9)
        accept = ["missed_target", *self.rng.sample(["replanning"], self.rng.randint(0, 1))]
        return {"buckets": {"web": bucket}, "size": size, "seed": seed, "accept": accept}

    @property
    def last(self):
        return [*self.mixtures][-1]

    def write(self, project=None):
        project = project or self.project
        (project.folder / "gone.txt").write_text("\n".join(self.listed))
        project.write_recipe(
            name="lab",
            store=str(self.project.folder / "store"),
            tokenizers={"words": "./words.json"},
            sources={"web": {"path": "web"}},
            mixtures=self.mixtures,
            packings={f"p{name}": {"from": name, "seq_len": 16} for name in self.mixtures},
        )

    def add_a_file(self):
        texts = [
            [next(self.unused_words) for _ in range(self.rng.randint(4, 12))] for _ in range(25)
        ]
        texts += [row["ids"] for row in self.rng.sample(self.rows, min(5, len(self.rows)))]
        number = next(self.files)
        rows = [
            {"text": " ".join(f"w{n}" for n in ids), "ids": ids, "url": f"u{number}-{place}"}
            for place, ids in enumerate(texts)
        ]
        self.rows += rows
        self.project.write_rows(f"web/{number}.jsonl", rows)

    def take_down(self):
        held = [row for row in self.rows if row["ids"][0] in self.run.held_out]
        self.listed += [row["url"] for row in self.rng.sample(self.rows, 3) + held[:1]]

    def shorten_the_list(self):
        self.listed = self.listed[:1] + self.listed[3:]

    def edit_a_stage(self):
        self.mixtures[self.rng.choice([*self.mixtures])]["seed"] += 1

    def forget_the_first_stage(self):
        first, second = [*self.mixtures, None][:2]
        if second and "@" in self.mixtures[second]["after"]["build"]:
            del self.mixtures[first]

    def collect(self):
        self.project.command("gc", "--older-than", 0, "--yes", "--exports")

    def build(self):
        self.project.build(f"packed/p{self.last}")
        self.built_rows = [*self.rows]

    def let_a_colleague_build(self):
        folder = self.project.folder.with_name(f"colleague{next(self.files)}")
        other = Project(shutil.copytree(self.project.folder, folder, ignore=lambda *_: ["store"]))
        (other.folder / "web/0.jsonl").unlink()
        self.write(other)
        (other.folder / "gone.txt").write_text("none")
        other.build()

    def train(self):
        name, key = self.last, f"packed/p{self.last}"
        train = self.served(key)
        faults = self.run.faults_of_stage(
            tokens_of(train), tokens_of(self.validation_of(name)), self.built_rows, self.listed
        )
        assert faults == []
        self.launched[key] = tokens_of(train)
        rows = self.rng.randint(1, len(train))
        self.run.read.update(tokens_of(train[n] for n in range(rows)))
        after = {"build": key + self.rng.choice(["", "@run"]), "rows": rows}
        self.mixtures[f"s{int(name[1:]) + 1}"] = self.stage() | {"after": after}

    def served(self, key, split="train"):
        return tokassets.open_dataset(self.project.recipe, key, split, run="run")

    def validation_of(self, name):
        mixture = self.project.graph().stage(f"mixture/{name}").built()
        has_one = "validation" in mixture.details.splits
        return self.served(f"mixture/{name}", "validation") if has_one else []

    def name_the_builds_that_were_trained(self):
        for after in (one["after"] for one in self.mixtures.values() if "after" in one):
            after["build"] = after["build"].removesuffix("@run") + "@run"


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(HISTORIES))
def test_a_history_keeps_the_runs_promises_or_is_refused(words, tmp_path, seed):
    lab = Lab(Project.from_template(words, tmp_path / "lab"), rng := random.Random(seed))
    events = [lab.add_a_file, lab.take_down, lab.shorten_the_list, lab.edit_a_stage, lab.collect]
    events += [lab.forget_the_first_stage, lab.let_a_colleague_build, lab.build]
    for _ in range(3):
        stages = len(lab.launched)
        for event in [*rng.choices(events, k=3), lab.build, *rng.choices(events, k=1), lab.train]:
            lab.write()
            with suppress(tokassets.TokassetsError):
                event()
        if len(lab.launched) == stages:  # it was refused, so do as the refusals say
            lab.name_the_builds_that_were_trained()
            lab.write()
            lab.build()
            lab.train()
        for key, tokens in lab.launched.items():
            assert tokens_of(lab.served(key)) == tokens
    assert len(lab.launched) == 3
