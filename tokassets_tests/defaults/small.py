"""One source `s` and one unshuffled mixture `m` of it, for the tests of defaults."""

from tokassets_tests.kit import warnings_of


def write(project, rows=None, source=(), mixture=(), **sections):
    if rows is not None:
        project.write_rows("data/a.jsonl", rows)
    project.write_recipe(
        sources={"s": {"path": "data", **dict(source)}} | sections.pop("sources", {}),
        mixtures={"m": {"sources": ["s"], "shuffle": False, **dict(mixture)}},
        **sections,
    )


def texts_in(project, split="train"):
    return [bytes(i for i in ids if i < 256).decode() for ids in project.ids("mixture/m", split)]


def trained(project):
    """Build, which must not warn, and return the texts of the training split."""
    assert warnings_of(project.build()) == []
    return texts_in(project)
