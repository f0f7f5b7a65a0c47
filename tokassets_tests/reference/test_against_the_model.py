"""Recipes that combine features, and histories of edits, give what the reference model allows."""

import os
import shutil
import tempfile
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import tokassets
from tokassets_tests.kit import EOS, Project, read_megatron
from tokassets_tests.reference import model
from tokassets_tests.reference.drawing import SITES, SOURCES, mixtures, rows_of, worlds, write


def examples(count):
    """Return seeded settings. `$TOKASSETS_MODEL_EXAMPLES` gives a longer search, which shrinks."""
    return settings(
        max_examples=int(os.environ.get("TOKASSETS_MODEL_EXAMPLES", count)),
        derandomize=True,
        database=None,
        deadline=None,
        phases=[
            Phase.generate,
            *([Phase.shrink] if "TOKASSETS_MODEL_EXAMPLES" in os.environ else []),
        ],
        suppress_health_check=list(HealthCheck),
    )


@contextmanager
def empty_project(template):
    with tempfile.TemporaryDirectory() as folder:
        yield Project.from_template(template, Path(folder, "project"))


def texts_in(folder):
    splits = {split: read_megatron(folder, split) for split in ("train", "validation")}
    assert all(ids[-1] == EOS for documents in splits.values() for ids in documents)
    return {
        split: [bytes(ids[:-1]).decode() for ids in documents]
        for split, documents in splits.items()
        if documents
    }


def needs(mixture):
    """Return the names of the mixtures that this one is built from."""
    excluded = [entry.partition("/")[0] for entry in mixture.get("exclude", []) if "/" in entry]
    return {*excluded, model.lender_of(mixture)} - {None}


def build_and_check(world, project, pinned=()):
    """Build each mixture. One may be refused that comes `after` any of the `pinned`."""
    write(world, project)
    world.built.clear()
    for name in sorted(world.recipe["mixtures"]):  # each needs only those with lower numbers
        if not needs(world.recipe["mixtures"][name]) <= world.built.keys():
            continue
        try:
            project.build(f"megatron/{name}")
        except tokassets.TokassetsError as error:
            follows_a_pin = world.recipe["mixtures"][name].get("after") in pinned
            if model.may_be_refused(world, name) or (follows_a_pin and "can mean" in str(error)):
                continue
            raise
        world.built[name] = texts_in(project.path(f"megatron/{name}"))
        assert model.faults_of(world, name) == [], name


@examples(6)
@given(worlds())
def test_a_few_recipes(template, world):
    with empty_project(template) as project:
        build_and_check(world, project)


@pytest.mark.slow
@examples(50)
@given(worlds())
def test_recipes_that_combine_features(template, world):
    with empty_project(template) as project:
        build_and_check(world, project)


class Killed(BaseException):
    pass


def build_until_killed(project, number):
    """Stop a build as it is about to publish its file with that number."""
    numbers, publish = count(), os.replace

    def publish_or_die(source, target):
        if next(numbers) >= number:
            raise Killed
        publish(source, target)

    with mock.patch("os.replace", publish_or_die), suppress(Killed, tokassets.TokassetsError):
        project.build()


def edit(world, draw):
    source = draw(st.sampled_from(SOURCES))
    files, seed = world.corpus[source], draw(st.integers(1000, 1999))
    name = draw(st.sampled_from(sorted(files)))
    match draw(st.sampled_from(["add a file", "change a file", "take down", "change a mixture"])):
        case "add a file":
            files[f"new{seed}.{name.partition('.')[2]}"] = rows_of(seed, source, 5)
        case "change a file":
            files[name] = files[name][2:] + rows_of(seed, source, 3)
        case "take down":
            world.lists["sites.txt"].append(draw(st.sampled_from(SITES[:3])))
        case "change a mixture":
            *earlier, last = world.recipe["mixtures"].items()
            world.recipe["mixtures"][last[0]] = draw(mixtures(dict(earlier)))


@pytest.mark.slow
@examples(10)
@given(worlds(), st.data())
def test_histories_of_edits_pins_kills_and_collections(template, world, data):
    with empty_project(template) as project:
        build_and_check(world, project)
        pinned = {}
        for step in range(data.draw(st.integers(1, 3))):
            for name in world.built:
                if data.draw(st.booleans(), f"pin {name}"):
                    project.command("pin", f"megatron/{name}", f"step{step}")
                    pinned[f"{name}@step{step}"] = world.built[name]
            edit(world, data.draw)
            if data.draw(st.booleans(), "kill"):
                write(world, project)
                build_until_killed(project, data.draw(st.integers(1, 40)))
            if data.draw(st.booleans(), "collect first"):
                project.command("gc", "--older-than", 0, "--yes", "--exports")
            keys = {key for pin in project.graph().refs.pins().values() for key in pin.folders}
            build_and_check(world, project, [key.removeprefix("mixture/") for key in keys])
            project.command("gc", "--older-than", 0, "--yes", "--exports")
            for name, splits in pinned.items():
                assert texts_in(tokassets.path(project.recipe, f"megatron/{name}")) == splits
                read = [bytes(ids[:-1]).decode() for ids in project.ids(f"mixture/{name}")]
                assert read == splits["train"]
        after_the_history = dict(world.built)
        with empty_project(template) as clean:
            build_and_check(world, clean)
        assert {name: world.built[name] for name in after_the_history} == after_the_history


def files_of(project, name):
    folder = project.path(f"megatron/{name}")
    own = [file for file in folder.iterdir() if file.name != "data_args.json"]  # it has the path
    return folder.name, {file.name: file.read_bytes() for file in own}


@pytest.mark.slow
@examples(12)
@given(worlds(), mixtures({}), st.randoms(use_true_random=False))
def test_adding_removing_or_reordering_an_entry_changes_no_other_export(
    template, world, unrelated, rng
):
    with empty_project(template) as project:
        build_and_check(world, project)
        alone = {name: files_of(project, name) for name in world.built}
        original = world.recipe

        def reordered(section):
            return dict(rng.sample([*section.items()], len(section)))

        crowded = {
            "sources": reordered(original["sources"] | {"idle": {"path": "web"}}),
            "mixtures": reordered(original["mixtures"] | {"a_stranger": unrelated}),
        }
        # In the same store; in a new one, where the stranger comes first; and without it again.
        for recipe, is_new_store in ((crowded, False), (crowded, True), (original, False)):
            if is_new_store:
                shutil.rmtree(project.folder / "store")
                shutil.copytree(template / "store", project.folder / "store")
            world.recipe = recipe
            build_and_check(world, project)
            assert {name: files_of(project, name) for name in alone} == alone


@pytest.mark.slow
@examples(15)
@given(worlds(), st.data())
def test_a_candidate_of_a_sweep_obeys_the_filters_of_its_mixture(template, world, data):
    name, mixture = [*world.recipe["mixtures"].items()][-1]
    buckets = {"a": {"sources": ["wiki"]}, "b": {"sources": ["web"]}}
    mixture["buckets"] = {n: one | {"weight": 1, "max_passes": 3} for n, one in buckets.items()}
    mixture |= {"size": 4}
    for setting in ("after", "lift"):
        mixture.pop(setting, None)
    world.recipe["sweeps"] = {"mix": {"from": name, "candidates": 4, "size": 4}}
    with empty_project(template) as project:
        build_and_check(world, project)
        if name in world.built and not model.may_be_refused(world, name):
            project.build("sweep/mix")
            key = f"sweep/mix/{data.draw(st.integers(0, 3))}"
            validation = world.built[name].get("validation")
            world.built[name] = {
                split: [bytes(ids[:-1]).decode() for ids in project.ids(key, split)]
                for split in world.built[name]
            }
            assert world.built[name].get("validation") == validation
            assert model.faults_of(world, name) == []
