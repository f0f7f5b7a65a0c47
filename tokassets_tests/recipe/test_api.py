"""Building from Python, and what the assets' pages say."""

from pathlib import Path

import pytest

import tokassets
from tokassets_tests.kit import EOS, SHORTEST, read_megatron, texts


@pytest.mark.slow
def test_a_dict_builds_what_its_yaml_builds(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    project.write_rows("data/a.jsonl", [{"text": "one", "n": 1}, {"text": "two", "n": 2}])
    recipe = SHORTEST | {"sources": {"web": {"path": "data", "drop": {"n": [2], "text": "x"}}}}
    project.write_recipe(**recipe)
    recipe["tokenizers"] = {"bytes": Path("bytes")}
    with pytest.raises(tokassets.TokassetsError, match="no complete build"):
        tokassets.path(recipe, "megatron/train")
    partial = tokassets.build(recipe, "mixture/all")
    [shard] = project.folder.glob("store/shards/*/*")
    shard.write_bytes(shard.read_bytes().replace(b"o\0n\0e", b"t\0w\0o"))
    with pytest.warns(UserWarning, match="was damaged or missing, and was rebuilt"):
        whole = tokassets.build(recipe)
    from_file = tokassets.build(project.recipe)
    folder = whole.path("megatron/train")
    assert read_megatron(folder) == [[*b"one", EOS]]
    assert folder == from_file.path("megatron/train") == tokassets.path(recipe, "megatron/train")
    assert [asset["built"] for asset in from_file.assets.values()] == [0] * 5
    assert len(tokassets.open_dataset(recipe, "mixture/all")) == 1
    with pytest.raises(tokassets.TokassetsError, match="In this build, there is no asset"):
        partial.path("megatron/train")


@pytest.mark.parametrize(
    ("recipe", "message"),
    [({"sorces": {}}, "^In the recipe: .*sorces.*sources"), ({"store": {1, 2}}, "YAML cannot")],
)
def test_a_wrong_dict_is_refused(recipe, message):
    with pytest.raises(tokassets.TokassetsError, match=message):
        tokassets.build(recipe)


def test_descriptions_come_from_the_recipe_and_hold_no_secret(project, monkeypatch):
    monkeypatch.setenv("BUCKET", "private")
    project.write_recipe(
        sources={
            "web": {"path": ["s3://key:pass@${BUCKET}/a", "`![x](y)"], "text": "body"},
            "b": {"hub": "me/b"},
        },
        mixtures={
            "all": {
                "buckets": {
                    "few": {"weight": 1, "sources": ["b"]},
                    "most": {"weight": 3, "sources": ["web"]},
                }
            }
        },
        packings={"blocks": {"from": "all", "seq_len": 2048}},
    )
    said = {key: stage.describe().split("\n\n") for key, stage in project.graph().stages.items()}
    assert said["raw/web"][:2] == ["Source `s3://${BUCKET}/a`, `` `![x](y) ``", "- text: `body`"]
    assert said["mixture/all"][0] == "Mixture of 75% most, 25% few."
    assert said["packed/blocks"][0] == "Packing of mixture `all` in blocks of 2,048 tokens."


@pytest.mark.slow
def test_every_bucket_has_a_sample_and_tables_stay_narrow(project):
    names = [f"b{number}" for number in range(12)]
    for seed, name in enumerate(names):
        project.write_rows(f"{name}.jsonl", texts(seed, 10))
    project.write_recipe(
        sources={name: {"path": f"{name}.jsonl"} for name in names},
        mixtures={"all": {"buckets": {name: {"weight": 1, "sources": [name]} for name in names}}},
    )
    manifest = project.build()["mixture/all"].manifest
    with project.runner() as runner:
        metadata = runner.graph.stages["mixture/all"].metadata(runner.context, manifest)
    for seed, name in enumerate(names):
        heading, _, text = metadata["sample"].text.partition(f"--- {name}: ")[2].partition("\n")
        assert heading.startswith(f"{name}/{name}.jsonl, row") and text.startswith(f"{seed}.")
    assert [*metadata["shares"].rows[0]] == ["bucket", "requested", "achieved"]
