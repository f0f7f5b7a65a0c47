"""What an export says of its sources: in the manifest, the Croissant and the card."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

from tokassets.base.errors import DataError
from tokassets_tests.kit import Project, built_keys, notes_of, read_megatron, said
from tokassets_tests.servers.hub import serve_hub

WEB = {"path": "web/*.jsonl"}


def export(project, **sources):
    project.write_rows("web/a.jsonl", ["abcde"])
    project.write_recipe(
        sources=sources,
        mixtures={"all": {"sources": list(sources)}},
        exports={"out": {"from": "all", "format": "huggingface"}},
    )
    manifest = project.build()["huggingface/out"].manifest
    folder = project.path("huggingface/out")
    return folder, manifest, json.loads((folder / "croissant.json").read_text())


def test_a_hub_source_gives_its_revision_licence_share_and_own_croissant(project):
    own = {"@type": "sc:Dataset", "name": "theirs"}
    files = {"README.md": b"---\nlicense: mit\n---\nA card.", "a.jsonl": b'{"text": "x"}\n'}
    with serve_hub() as hub:
        commit = hub.add("them/set", files, croissant=own).head
        sources = {"far": {"hub": "them/set", "files": "*.jsonl"}, "web": WEB | {"license": "ISC"}}
        folder, manifest, croissant = export(project, **sources)
    far, web = croissant["prov:wasDerivedFrom"]
    assert (far["identifier"], far["version"], far["license"]) == ("them/set", commit, "mit")
    assert [source["additionalProperty"]["value"] for source in (far, web)] == [0.25, 0.75]
    assert json.loads((folder / far["subjectOf"]).read_text()) == own
    assert croissant["license"] == ["ISC", "mit"]
    assert said(manifest.findings) == []


@pytest.mark.parametrize(
    ("stated", "licences"),
    [
        ("MIT", ["MIT"]),
        ({"@type": "sc:CreativeWork", "url": "urn:terms"}, ["urn:terms"]),
        (["MIT", {"name": "ISC"}], ["ISC", "MIT"]),
        (["MIT", {"text": "see the paper"}], None),
    ],
)
def test_a_local_croissant_is_kept_and_gives_the_licence(project, stated, licences):
    own = {"@type": "sc:Dataset", "license": stated}
    (project.folder / "web").mkdir()
    (project.folder / "web/croissant.json").write_text(json.dumps(own))
    folder, _, croissant = export(project, web=WEB)
    assert json.loads((folder / "sources/web.croissant.json").read_text()) == own
    assert croissant.get("license") == licences


def test_no_licence_is_invented(project):
    project.write_rows("more/a.jsonl", ["fg"])
    more = {"path": "more/a.jsonl", "license": "MIT"}
    folder, manifest, croissant = export(project, web=WEB, more=more)
    assert "license" not in croissant
    stated = {s["name"]: s.get("license") for s in croissant["prov:wasDerivedFrom"]}
    assert stated == {"web": None, "more": "MIT"}
    assert said(manifest.findings) == []
    assert "| not stated |" in (folder / "README.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("push_to", [None, "me/tokens"])
def test_a_missing_licence_is_warned_of_for_a_push(project, monkeypatch, push_to):
    project.write_rows("web/a.jsonl", ["abcde"])
    project.write_recipe(
        sources={"far": {"hub": "them/set", "files": "*.jsonl"}, "web": WEB},
        mixtures={"all": {"sources": ["far", "web"]}},
        exports={"out": {"from": "all", "format": "huggingface", "push_to": push_to}},
    )
    with serve_hub() as hub:
        monkeypatch.setenv("HF_TOKEN", hub.token)
        hub.add("them/set", {"a.jsonl": b'{"text": "x"}\n'})
        warnings = project.build()["huggingface/out"].warnings
    assert warnings == ["No licence is stated for far, web; add `license:`."] * bool(push_to)


def test_the_manifest_and_the_croissant_list_every_file_and_no_location(project):
    folder, _, croissant = export(project, web=WEB)
    files = {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*") if f.is_file()}
    assert not any(str(project.folder).encode() in content for content in files.values())
    manifest = json.loads(files.pop("manifest.json"))
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    assert {name: record["sha256"] for name, record in manifest["files"].items()} == hashes
    del hashes["croissant.json"]
    listed = [file for file in croissant["distribution"] if file["@type"] == "cr:FileObject"]
    assert {file["contentUrl"]: file["sha256"] for file in listed} == hashes
    assert manifest["fingerprint"] == folder.name
    assert manifest["settings"]["mixture"]["end"] == 257
    assert manifest["settings"]["sources"]["web"]["tokens"] == 6
    assert {"tokassets", "tokenizers", "transformers"} <= set(manifest["versions"])


def test_what_a_source_says_stays_text_in_the_card(project):
    from markdown_it import MarkdownIt

    live = "<img src=x> ![a](b) [c](d) **e** `f` | g\n\n# h\n---\n\x1b[31m &lt;"
    described = dict.fromkeys(("license", "description", "url", "creator"), live)
    folder, _, _ = export(project, web=WEB | described)
    card = (folder / "README.md").read_text()
    html = MarkdownIt().enable("table").render(card.split("\n---\n", 1)[1])
    shown = "&lt;img src=x&gt; ![a](b) [c](d) **e** `f` | g # h --- [31m &amp;lt;"
    assert html.count(f"<td>{shown}</td>") == 2
    assert not any(markup in html for markup in ("<img", "<a ", "<strong", "\x1b"))


def data_files(project):
    files = project.folder.glob("store/exports/*/*/data/*")
    return {file: (file.stat().st_ino, file.stat().st_mtime_ns) for file in files}


@pytest.mark.slow
def test_new_provenance_rewrites_no_data_file(project):
    (project.folder / "web").mkdir()
    (project.folder / "web/croissant.json").write_text('{"name": "theirs"}')
    first, _, _ = export(project, web=WEB)
    before = data_files(project)
    (project.folder / "web/croissant.json").unlink()
    folder, _, croissant = export(project, web=WEB | {"license": "MIT"})
    assert (folder, data_files(project)) == (first, before)
    assert croissant["license"] == ["MIT"]
    assert "| MIT |" in (folder / "README.md").read_text()
    assert project.json("verify", "huggingface/out")["problems"] == []


@pytest.mark.slow
def test_an_export_of_a_released_store_gains_a_licence_and_no_warning(tmp_path):
    released = Path(__file__).parents[1] / "compatibility/format_1"
    project = Project.from_template(released, tmp_path / "p")
    documents = read_megatron(project.path("megatron/train"))
    recipe = project.recipe.read_text()
    project.recipe.write_text(recipe.replace("notes.jsonl", "notes.jsonl, license: MIT"))
    outcome = project.answer("accept: [missed_target]")["megatron/train"]
    assert read_megatron(project.path("megatron/train")) == documents
    assert (outcome.manifest.settings.sources["notes"].license, outcome.warnings) == ("MIT", [])


def test_a_licence_never_reaches_another_projects_export_of_the_same_data(
    project, template, tmp_path
):
    other = Project.from_template(template, tmp_path / "other")
    shutil.rmtree(other.folder / "store")
    (other.folder / "store").symlink_to(project.folder / "store")
    assert export(project, web=WEB)[0].name == export(other, web=WEB)[0].name
    for _ in range(2):
        assert export(other, web=WEB | {"license": "MIT"})[2]["license"] == ["MIT"]
        assert "license" not in (project.path("huggingface/out") / "croissant.json").read_text()
        assert not built_keys(project.build())


@pytest.mark.slow
@pytest.mark.parametrize("refusals", [2, 99])
def test_a_busy_hub_never_takes_the_licence_away(project, refusals):
    with serve_hub() as hub:
        hub.add("them/set", {"a.jsonl": b'{"text": "x"}\n'}, croissant={"license": "MIT"})
        far = {"hub": "them/set", "files": "*.jsonl"}
        _, before, _ = export(project, far=far)
        hub.throttle("croissant", refusals)
        _, after, croissant = export(project, far=far)
        assert said(project.build()["raw/far"].findings) == []
    assert (after, croissant["license"]) == (before, ["MIT"])


@pytest.mark.slow
def test_a_first_build_goes_on_without_the_hubs_croissant_only_if_a_licence_is_known(project):
    with serve_hub() as hub:
        hub.add("them/set", {"a.jsonl": b'{"text": "x"}\n'}, croissant={"license": "MIT"})
        hub.throttle("croissant", 99)
        far = {"hub": "them/set", "files": "*.jsonl"}
        with pytest.raises(
            DataError, match=r"Croissant of them/set.*give the source a `license:`"
        ) as e:
            export(project, far=far)
        assert ".." not in str(e.value)
        assert export(project, far=far | {"license": "ISC"})[2]["license"] == ["ISC"]


def test_a_local_croissant_that_cannot_be_read_is_noted(project):
    export(project, web=WEB)
    (project.folder / "web/croissant.json").write_text('{"license": "MI')
    assert "croissant.json cannot be read" in notes_of(project.build())
