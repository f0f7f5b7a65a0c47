"""A project in a folder: write a recipe and data, build them, and read the result back.

The tokenizer `./bytes` gives each UTF-8 byte its own value as its id, so expected tokens can be
written down without a tokenizer: `list(text.encode())`.
"""

import json
import os
import random
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from ruamel.yaml import YAML

from tokassets.base.findings import QuestionError
from tokassets.compute.pool import InlinePool
from tokassets.recipe.graph import Graph
from tokassets.recipe.runner import Runner

BOS, EOS, PAD, TURN = 256, 257, 258, 259
CHAT_TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
SHORTEST = {
    "sources": {"web": {"path": "data/*.jsonl"}},
    "mixtures": {"all": {"sources": ["web"]}},
    "exports": {"train": {"from": "all", "format": "megatron"}},
}


def write_byte_tokenizer(folder):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    # Byte-level BPE spells printable bytes as themselves, and the others from U+0100 up.
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    others = iter(range(256, 512))
    vocabulary = {chr(byte if byte in printable else next(others)): byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", "<pad>", "<turn>"])
    folder.mkdir(parents=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": CHAT_TEMPLATE}
    config |= {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def make_template(folder):
    project = Project(folder)
    write_byte_tokenizer(folder / "bytes")
    project.write_recipe()
    project.build()
    shutil.rmtree(folder / "store" / "refs")
    return folder


def texts(seed, count, shortest=5, longest=200):
    """Distinct ASCII texts, so that a text's length is its number of tokens."""
    rng = random.Random(seed)
    return [
        (f"{seed}.{n} " + "".join(rng.choices("abcdefgh  \n", k=longest)))[
            : max(rng.randint(shortest, longest), len(f"{seed}.{n} "))
        ]
        for n in range(count)
    ]


def chat(*turns):
    """A row whose turns alternate between the user and the assistant."""
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[n % 2], "content": t} for n, t in enumerate(turns)]}


def read_megatron(folder, split="train"):
    """Every document of an export as a list of ids, by a reader that shares no code with ours."""
    documents = []
    for index in sorted(Path(folder).glob(f"{split}_[0-9]*.idx")):
        header = index.read_bytes()
        count = int.from_bytes(header[18:26], "little")
        lengths = np.frombuffer(header, "<i4", count, 34)
        ids = np.fromfile(index.with_suffix(".bin"), {8: "<u2", 4: "<i4"}[header[17]])
        documents += [part.tolist() for part in np.split(ids, np.cumsum(lengths)[:-1])]
    return documents


@dataclass
class Project:
    folder: Path

    @classmethod
    def from_template(cls, template, folder):
        shutil.copytree(template, folder)
        return cls(folder)

    @property
    def recipe(self):
        return self.folder / "tokassets.yaml"

    def write_recipe(self, **sections):
        """The tokenizer is `./bytes`, called `bytes`, unless `tokenizers` is given."""
        content = {"tokenizers": {"bytes": "./bytes"}} | sections
        self.recipe.write_text(json.dumps(content, indent=1))

    def write_rows(self, name, rows):
        """JSONL; a string stands for `{"text": ...}`."""
        file = self.folder / name
        file.parent.mkdir(parents=True, exist_ok=True)
        lines = (json.dumps({"text": row} if isinstance(row, str) else row) for row in rows)
        file.write_text("".join(line + "\n" for line in lines))
        return file

    def graph(self):

        return Graph(self.recipe)

    def runner(self, workers=None):
        """Below Dagster, and in this process unless `workers` is given or there is a cluster."""
        graph = self.graph()
        is_inline = workers is None and not graph.recipe.compute.given("dask", "slurm")
        return Runner(graph, InlinePool() if is_inline else graph.open_pool(workers))

    def build(self, *keys, workers=None, partitions=None):
        """Outcomes by key."""
        with self.runner(workers) as runner:
            keys = runner.graph.with_upstream(keys or runner.graph.stages)
            runner.expect(keys if workers else ())
            runner.build_all(keys, partitions)
        return runner.outcomes

    def questions(self, *keys):
        """Build, which must stop. Return the text of each open question, by its name."""
        with pytest.raises(QuestionError) as stopped:
            self.build(*keys)
        return {one.question.name: str(one) for one in stopped.value.questions}

    def add_settings(self, section, name, **settings):
        recipe = YAML(typ="safe").load(self.recipe)
        entry = recipe[section].get(name, {})
        recipe[section][name] = ({"path": entry} if isinstance(entry, str) else entry) | settings
        self.recipe.write_text(json.dumps(recipe, indent=1, default=str))

    def answer(self, *lines, keys=()):
        """Build, add one printed line for each question, and build again. Return the outcomes.

        Each of `lines` must stand in the message of one question, which says where it goes.
        """
        with pytest.raises(QuestionError) as stopped:
            self.build(*keys)
        questions = stopped.value.questions
        assert len(questions) == len(lines), str(stopped.value)
        for line, question in zip(lines, questions, strict=True):
            assert f"`{line}`" in str(question)
        for entry in {question.entry for question in questions}:
            settings = {}
            for line, question in zip(lines, questions, strict=True):
                if question.entry == entry:
                    added = YAML(typ="safe").load(line)
                    accepted = settings.get("accept", []) + added.pop("accept", [])
                    settings |= added | {"accept": accepted}
            kind, name = entry.split(" ", 1)
            self.add_settings(f"{kind}s", name.strip("'"), **settings)
        return self.build(*keys)

    def path(self, key):
        stage = self.graph().stage(key)
        location = stage.location(stage.built().folder)
        return location if "://" in location else Path(location)

    def rows(self, key, split="train", epoch=0):
        """Every row of a mixture or a packing, as dicts of lists."""
        from tokassets import open_dataset

        dataset = open_dataset(self.recipe, key, split)
        dataset.set_epoch(epoch)
        return [{name: column.tolist() for name, column in row.items()} for row in dataset]

    def usage(self, key):
        """What a build prints on how to train on an export."""
        stage = self.graph().stage(key)
        return "\n".join(stage.usage(stage.built()))

    def ids(self, key, split="train", epoch=0):
        return [row["input_ids"] for row in self.rows(key, split, epoch)]

    def cli(self, *arguments, exits=0, env=None):
        """The real command, in a process of its own."""
        result = subprocess.run(
            [sys.executable, "-m", "tokassets", *map(str, arguments)],
            cwd=self.folder,
            env=os.environ | (env or {}),
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert result.returncode == exits, result.stdout + result.stderr
        assert "Traceback" not in result.stderr, result.stderr
        return result

    def command(self, *arguments):
        """A command in this process, which is quicker. Its stdout; errors are raised."""
        from typer.testing import CliRunner

        from tokassets.commands.app import app

        words = [*map(str, arguments), "--recipe", str(self.recipe)]
        return CliRunner().invoke(app, words, catch_exceptions=False).stdout

    def json(self, *arguments):
        return json.loads(self.command(*arguments, "--json"))


def notes_of(outcomes):
    """Every note of a build, a line each."""
    return "\n".join(note for outcome in outcomes.values() for note in outcome.findings.notes)


def said(findings):
    """The notes and the questions of one object, open or not."""
    return [*findings.notes, *(f"{q.problem}. {q.remedy}" for q in findings.questions)]


def warnings_of(outcomes):
    return [warning for outcome in outcomes.values() for warning in outcome.warnings]


def pieces_tokenized(outcomes):
    return sum(
        share.built
        for key, outcome in outcomes.items()
        if key.startswith("tokens/")
        for share in outcome.tallies.values()
    )


def built_keys(outcomes):
    """The assets of which something was made, and not reused."""
    return [key for key, o in outcomes.items() if any(share.built for share in o.tallies.values())]


@dataclass
class DagsterRun:
    succeeded: bool
    checks: dict  # by asset key and name, whether it passed
    materialized: set


def run_in_dagster(project, *keys):
    """A real Dagster run, whose tasks run in this process so that a test can change them."""

    from tokassets.assets.home import dagster_home
    from tokassets.assets.instance import launch, open_instance

    home = dagster_home(project.recipe)
    with project.runner() as runner, open_instance(home) as instance:
        launched = launch(runner, runner.graph.with_upstream(keys), instance)
        entries = instance.all_logs(launched.run_id)
    events = [entry.dagster_event for entry in entries if entry.dagster_event]
    checks = [
        e.event_specific_data for e in events if e.event_type_value == "ASSET_CHECK_EVALUATION"
    ]
    return DagsterRun(
        launched.failures is None,
        {(c.asset_key.to_user_string(), c.check_name): c.passed for c in checks},
        {e.asset_key.to_user_string() for e in events if e.is_step_materialization},
    )
