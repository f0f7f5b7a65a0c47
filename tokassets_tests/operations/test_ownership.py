"""Projects that share a store never get, or lose, each other's builds."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from tokassets.base.errors import DataError, RecipeError
from tokassets.store.files import Store
from tokassets_tests.kit import EOS, SHORTEST, Project, built_keys, read_megatron
from tokassets_tests.operations.rig import as_another_user

pytestmark = pytest.mark.slow


@pytest.fixture
def make(template, tmp_path):
    """A project whose one document is its own name, on the store `shared`."""
    shutil.copytree(template / "store", tmp_path / "shared")

    def make(name, /, *, linked=False, **settings):
        project = Project.from_template(template, tmp_path / name)
        shutil.rmtree(project.folder / "store")
        if linked:
            (project.folder / "store").symlink_to(tmp_path / "shared")
        project.write_rows("data/a.jsonl", [name])
        store = {} if linked else {"store": str(tmp_path / "shared")}
        project.write_recipe(**SHORTEST | store | settings)
        return project

    return make


def text_of(project):
    [ids] = project.ids("mixture/all")
    written = Store(str(project.path("megatron/train"))).read("train_00000.bin")
    assert np.frombuffer(written, "<u2").tolist() == ids and ids[-1] == EOS
    assert project.json("verify", "megatron/train")["ok"]
    return bytes(ids[:-1]).decode()


def assert_has_no_build(project):
    for read in (project.path, project.ids, lambda key: project.json("verify", key)):
        with pytest.raises(DataError, match="no complete build"):
            read("mixture/all")


def told_of_names(outcomes):
    return any("`name:`" in warning for o in outcomes.values() for warning in o.warnings)


@contextmanager
def mounted(project):
    """As in a container: at the one path where every project is."""
    inside = Project(project.folder.rename(project.folder.with_name("app")))
    try:
        yield inside
    finally:
        inside.folder.rename(project.folder)


def test_projects_that_link_to_one_store_keep_their_own(make):
    a, b = make("a", linked=True), make("b", linked=True)
    assert not told_of_names(a.build())
    assert_has_no_build(b)
    assert not told_of_names(b.build())
    assert a.json("gc", "--older-than", 0, "--yes", "--exports")["garbage"] == []
    assert (text_of(a), text_of(b)) == ("a", "b")


def test_a_link_to_a_project_leads_to_its_builds(make, tmp_path):
    make("a").build()
    (tmp_path / "deep").mkdir()
    (tmp_path / "deep/link").symlink_to(tmp_path / "a")
    assert text_of(Project(tmp_path / "deep/link")) == "a"


def test_projects_that_link_to_one_recipe_keep_their_own(make):
    a, b = make("a"), make("b")
    b.recipe.unlink()
    b.recipe.symlink_to(a.recipe)
    a.build()
    assert_has_no_build(b)


@pytest.mark.parametrize("store", ["shared", pytest.param("s3", marks=pytest.mark.slow)])
def test_containers_with_one_path_are_told_to_set_a_name_and_keep_their_own(make, request, store):
    settings = {"store": "s3://bucket/store"} if store == "s3" else {}
    a, b = make("a", **settings), make("b", **settings)
    if store == "s3":
        request.getfixturevalue("s3")
    with mounted(a) as inside:
        assert not told_of_names(inside.build())
    with mounted(b) as inside:
        assert told_of_names(inside.build())
    for project in (a, b, a):
        with mounted(project) as inside:
            assert inside.json("gc", "--older-than", 0, "--yes", "--exports")["garbage"] == []
            assert text_of(inside) == project.folder.name
            assert told_of_names(inside.build())


def test_a_container_that_never_built_is_refused_and_told_of_names(make):
    with mounted(make("a")) as inside:
        inside.build()
    with mounted(make("b")) as inside:
        assert_has_no_build(inside)
        with pytest.raises(DataError, match="give the recipe a `name:`"):
            inside.command("path", "megatron/train")


def test_names_keep_containers_apart(make):
    a, b = make("a", name="team_a"), make("b", name="team_b")
    with mounted(a) as inside:
        assert not told_of_names(inside.build())
    with mounted(b) as inside:
        assert_has_no_build(inside)
        assert not told_of_names(inside.build())
        assert inside.json("gc", "--older-than", 0, "--yes", "--exports")["garbage"] == []
    assert (text_of(a), text_of(b)) == ("a", "b")  # wherever they are


def test_a_name_that_another_recipe_has_is_warned_of(make):
    make("a", name="team").build()
    assert told_of_names(make("b", name="team").build())


def test_a_projects_own_build_wins_over_a_namesakes(make):
    a, b = make("a", name="team"), make("b", name="team")
    a.build()
    a.command("path", "megatron/train", "--run", "one")
    b.build()
    assert (text_of(a), text_of(b)) == ("a", "b")
    with pytest.raises(RecipeError, match="has this one's `name` and another build"):
        b.command("path", "megatron/train", "--run", "one")
    b.command("gc", "--older-than", 0, "--yes", "--exports")
    assert text_of(a) == "a"


def test_a_colleagues_pin_can_be_read_and_continued(make, tmp_path):
    a, b = make("a", name="team_a"), make("b", name="team_b")
    a.build()
    theirs = a.command("path", "megatron/train", "--run", "one")
    assert b.command("path", "megatron/train@team_a/one") == theirs
    b.write_rows("data/b.jsonl", ["a"])
    mixtures = {"all": {"sources": ["web"], "after": "all@team_a/one"}}
    b.write_recipe(**SHORTEST | {"mixtures": mixtures}, name="team_b", store=f"{tmp_path}/shared")
    b.build()
    assert text_of(b) == "b"
    with pytest.raises(RecipeError, match="of project 'team_c' has no pin 'one'"):
        b.command("path", "megatron/train@team_c/one")


def test_taking_a_name_builds_nothing_again(make, tmp_path):
    a = make("a")
    a.build()
    a.write_recipe(**SHORTEST, store=str(tmp_path / "shared"), name="team")
    assert not built_keys(a.build())


@pytest.mark.parametrize("state", ["gone", "unreadable"])
def test_the_builds_of_a_project_that_cannot_be_seen_are_not_adopted(make, state):
    a, b = make("a"), make("b")
    a.build()
    if state == "gone":
        shutil.rmtree(a.folder)
    with as_another_user(*[a.folder] * (state == "unreadable")):
        assert_has_no_build(b)


def test_a_project_moved_with_its_store_opens_and_is_not_warned(make, tmp_path):
    a = make("a", store="../shared")
    a.build()
    (tmp_path / "disk").mkdir()
    for name in ("a", "shared"):
        shutil.move(tmp_path / name, tmp_path / "disk")
    moved = Project(tmp_path / "disk/a")
    assert text_of(moved) == "a"
    assert not told_of_names(moved.build())


def test_a_released_store_behind_a_link_opens_but_not_for_a_stranger(tmp_path):
    released = Path(__file__).parents[1] / "compatibility/format_1"
    owner, stranger = (Project.from_template(released, tmp_path / n) for n in ("owner", "stranger"))
    shutil.rmtree(stranger.folder / "store")
    (stranger.folder / "store").symlink_to(owner.folder / "store")
    with pytest.raises(DataError, match="no complete build"):
        stranger.path("megatron/train")
    (tmp_path / "disk").mkdir()
    (owner.folder / "store").symlink_to(shutil.move(owner.folder / "store", tmp_path / "disk"))
    assert len(read_megatron(owner.path("megatron/train"))) == 11
