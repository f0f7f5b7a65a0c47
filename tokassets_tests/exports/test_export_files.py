"""What the megatron and jsonl formats write, and what they refuse."""

import gzip
import json
import shutil
from unittest.mock import Mock

import pytest

from tokassets.base.errors import RecipeError
from tokassets.commands.verify import verify_key
from tokassets.compute.pool import InlinePool
from tokassets_tests.kit import EOS, SHORTEST, Project, chat, read_megatron, texts

CHATS = {"web": {"path": "data/*.jsonl", "chat": "messages"}}


@pytest.mark.parametrize(
    ("wanted", "max_id", "dtype"),
    [("auto", 65535, "uint16"), ("auto", 65536, "int32"), ("int32", 9, "int32")],
)
def test_the_dtype_follows_the_largest_id(project, wanted, max_id, dtype):
    export = SHORTEST["exports"]["train"] | {"dtype": wanted}
    project.write_recipe(**SHORTEST | {"exports": {"train": export}})
    assert project.graph().stages["megatron/train"].dtype(Mock(max_id=max_id)) == dtype


@pytest.mark.slow
def test_an_added_token_past_uint16_widens_the_dtype_or_is_refused(project):
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({f"w{n}": n for n in range(65536)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save(str(project.folder / "wide.json"))
    project.write_rows("data/a.jsonl", ["w1 w65535"])
    recipe = SHORTEST | {
        "tokenizers": {"wide": {"path": "wide.json", "loader": "file", "engine": "reference"}},
        "mixtures": {"all": {"sources": ["web"], "end_document": "<end>"}},
    }
    forced = {"train": {"from": "all", "format": "megatron", "dtype": "uint16"}}
    project.write_recipe(**recipe | {"exports": forced})
    with pytest.raises(RecipeError, match=r"exports\.train\.dtype: uint16 cannot hold .* 65,536"):
        project.build()
    assert not (project.folder / "store/exports").exists()
    project.write_recipe(**recipe)
    project.build()
    assert read_megatron(project.path("megatron/train")) == [[1, 65535, 65536]]


@pytest.mark.parametrize(("documents", "files"), [(3, 1), (600, 2)])
def test_a_small_mixture_goes_into_fewer_files(project, documents, files):
    project.write_rows("data/a.jsonl", texts(1, documents, 1000, 1000))
    project.write_recipe(**SHORTEST, partitions=4)
    project.build()
    folder = project.path("megatron/train")
    bins = sorted(folder.glob("*.bin"))
    assert len(bins) == files
    assert read_megatron(folder) == project.ids("mixture/all")
    blend = [w for f in bins for w in (str(f.stat().st_size // 2), str(f.with_suffix("")))]
    data_args = json.loads((folder / "data_args.json").read_text())
    assert data_args == {"train": blend, "valid": None, "test": None}


def test_data_args_follow_a_moved_store(project, tmp_path):
    project.write_rows("data/a.jsonl", ["ab"])
    project.write_recipe(**SHORTEST)
    project.build()
    moved = Project(shutil.move(project.folder, tmp_path / "moved"))
    moved.build()
    folder = moved.path("megatron/train")
    train = json.loads((folder / "data_args.json").read_text())["train"]
    assert train == ["3", str(folder / "train_00000")]


@pytest.mark.parametrize(
    ("origin", "remark"), [("all", None), ("concat", "--seq-length 64"), ("whole", "undoes")]
)
def test_a_megatron_export_of_a_packing_says_how_it_is_read(project, origin, remark):
    project.write_rows("data/a.jsonl", texts(1, 20))
    project.write_recipe(
        **SHORTEST | {"exports": {"train": {"from": origin, "format": "megatron"}}},
        packings={m: {"from": "all", "seq_len": 64, "method": m} for m in ("concat", "whole")},
    )
    project.build("megatron/train")
    remarks = [line for line in project.usage("megatron/train").splitlines() if "GPTData" in line]
    assert [remark in line for line in remarks] == ([True] if remark else [])
    key = f"packed/{origin}" if remark else "mixture/all"
    assert read_megatron(project.path("megatron/train")) == project.ids(key)


@pytest.mark.parametrize("origin", ["all", "blocks"])
def test_a_chat_mask_is_dropped_only_when_asked(project, origin):
    project.write_rows("data/a.jsonl", [chat("hi", "ho")])
    export = {"from": origin, "format": "megatron"}
    recipe = SHORTEST | {"sources": CHATS, "packings": {"blocks": {"from": "all", "seq_len": 64}}}
    project.write_recipe(**recipe | {"exports": {"train": export}})
    with pytest.raises(RecipeError, match="drop_mask"):
        project.build()
    project.write_recipe(**recipe | {"exports": {"train": export | {"drop_mask": True}}})
    project.build()
    assert read_megatron(project.path("megatron/train")) == project.ids("mixture/all")


def read_jsonl(folder, label):
    files = sorted(folder.glob(f"{label}_[0-9]*.jsonl.gz"))
    return [
        json.loads(line) for f in files for line in gzip.decompress(f.read_bytes()).splitlines()
    ]


def test_jsonl_is_a_row_a_line_with_no_name_or_time(project):
    project.write_rows("data/a.jsonl", ["ab"])
    project.write_recipe(**SHORTEST | {"exports": {"plain": {"from": "all", "format": "jsonl"}}})
    project.build()
    content = (project.path("jsonl/plain") / "train_00000.jsonl.gz").read_bytes()
    assert content[3:8] == bytes(5)
    assert gzip.decompress(content) == b'{"input_ids":[97,98,%d]}\n' % EOS


@pytest.mark.slow
@pytest.mark.parametrize("is_chat", [False, True])
def test_documents_chats_and_blocks_have_the_same_bytes_anywhere(
    project, template, tmp_path, is_chat
):
    rows = [chat(t, t) if is_chat else t for t in texts(1, 60, 5, 30)]
    other = Project.from_template(template, tmp_path / "elsewhere")
    (other.folder / "bytes").rename(other.folder / "renamed")
    exports = {
        f"{origin}_{format}": {"from": origin, "format": format}
        for origin in ("all", "blocks")
        for format in ("jsonl", "huggingface")
    }
    files = []
    for each, tokenizer in [(project, "./bytes"), (other, "./renamed")]:
        each.write_rows("data/a.jsonl", rows)
        each.write_recipe(
            tokenizers={"bytes": tokenizer},
            partitions=3,
            sources=CHATS if is_chat else SHORTEST["sources"],
            mixtures={"all": {"sources": ["web"], "holdout": 200}},
            packings={"blocks": {"from": "all", "seq_len": 128, "epochs": 2}},
            exports=exports,
        )
        each.build()
        root = each.folder / "store/exports"
        found = [*root.rglob("*.gz"), *root.rglob("*.parquet")]
        files.append({file.relative_to(root): file.read_bytes() for file in found})
    assert len(files[0]) == 2 * (4 + 7)
    assert files[0] == files[1]
    documents, blocks = project.path("jsonl/all_jsonl"), project.path("jsonl/blocks_jsonl")
    assert read_jsonl(documents, "train") == project.rows("mixture/all")
    assert read_jsonl(documents, "validation") == project.rows("mixture/all", "validation")
    assert read_jsonl(blocks, "train") == project.rows("packed/blocks")
    assert read_jsonl(blocks, "train_epoch_2") == project.rows("packed/blocks", epoch=1)


def test_to_puts_the_export_under_its_fingerprint(project):
    project.write_rows("data/a.jsonl", ["ab"])
    exports = {"plain": {"from": "all", "format": "jsonl", "to": "out"}}
    project.write_recipe(**SHORTEST | {"exports": exports})
    fingerprint = project.build()["jsonl/plain"].manifest.fingerprint
    assert project.path("jsonl/plain") == project.folder / "out" / fingerprint
    assert read_jsonl(project.path("jsonl/plain"), "train") == [{"input_ids": [97, 98, EOS]}]
    assert verify_key(project.graph(), "jsonl/plain", InlinePool()).problems == []
