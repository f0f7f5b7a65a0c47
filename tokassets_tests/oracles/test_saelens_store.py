"""SAELens's ActivationsStore reads exports of fixed-length blocks."""

import json
import shutil

import pytest

from tokassets_tests.kit import BOS, SHORTEST, Project, chat, texts

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("datasets_cache"),
    pytest.mark.filterwarnings("ignore"),
]


def build(project, **sections):
    project.write_rows("data/a.jsonl", texts(1, 60))
    project.write_recipe(
        sources=SHORTEST["sources"],
        mixtures={"all": {"sources": ["web"], "end_document": None}},
        packings={
            "blocks": {"from": "all", "seq_len": 128, "begin_block": "bos", "separator": "bos"}
        },
        exports={"sae": {"from": "blocks", "format": "huggingface"}},
        **sections,
    )
    project.build()
    return project.path("huggingface/sae")


def small_model(tokenizer_name):
    from sae_lens.load_model import HookedProxyLM
    from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    config = GPT2Config(vocab_size=len(tokenizer), n_positions=128, n_embd=8, n_layer=1, n_head=1)
    return HookedProxyLM(GPT2LMHeadModel(config), tokenizer)


def open_store(documented, folder, model):
    hook = {"hook_name": "transformer.h.0", "d_in": 8}
    return documented("trainers.md#SAELens", folder=str(folder), model=model, **hook)["store"]


def test_a_local_tokenizer_is_found_also_after_the_store_has_moved(project, documented, tmp_path):
    before = build(project, partitions=2)
    moved = Project(shutil.move(project.folder, tmp_path / "moved"))
    folder = build(moved, partitions=2)
    assert folder.name == before.name
    model = small_model(moved.folder / "bytes")
    store = open_store(documented, folder, model)
    blocks = moved.ids("packed/blocks")
    batch = store.get_batch_tokens(len(blocks))
    assert batch.tolist() == blocks
    assert {block[0] for block in blocks} == {BOS}
    assert store.get_activations(batch[:2]).shape[:2] == (2, 128)

    model.tokenizer.add_tokens(["<another>"])
    with pytest.raises(ValueError, match="does not match model tokenizer"):
        open_store(documented, folder, model)


def test_a_hub_tokenizer_is_named_by_its_id(project, documented):
    from sae_lens.pretokenize_runner import PretokenizedDatasetMetadata

    name = "openai-community/gpt2"
    folder = build(project, tokenizers={"gpt2": {"path": name, "engine": "reference"}})
    metadata = PretokenizedDatasetMetadata(**json.loads((folder / "sae_lens.json").read_text()))
    assert (metadata.tokenizer_name, metadata.context_size) == (name, 128)
    assert (metadata.begin_batch_token, metadata.sequence_separator_token) == (50256, 50256)
    assert "sae_lens.json" in json.loads((folder / "manifest.json").read_text())["files"]
    assert not (folder / "tokenizer").exists()
    store = open_store(documented, folder, small_model(name))
    assert store.get_batch_tokens(4).tolist() == project.ids("packed/blocks")[:4]


def test_blocks_of_chats_are_read_and_an_activation_is_traced(project, documented):
    project.write_rows("chats.jsonl", [chat(text, text[::-1]) for text in texts(1, 12)])
    packing = {"from": "all", "seq_len": 128, "method": "concat", "begin_block": "bos"}
    project.write_recipe(
        sources={"chats": {"path": "chats.jsonl", "chat": "messages", "train_on": "all"}},
        mixtures={"all": {"sources": ["chats"]}},
        packings={"blocks": packing},
        exports={"sae": {"from": "blocks", "format": "huggingface"}},
    )
    project.build()
    model = small_model(project.folder / "bytes")
    batch = open_store(documented, project.path("huggingface/sae"), model).get_batch_tokens(4)
    assert batch.tolist() == project.ids("packed/blocks")[:4]
    hits = documented("trainers.md#SAELens", 1, recipe=project.recipe)["hits"]
    assert [hit["token"] for hit in hits] == batch[[0, 0, 3], [5, 90, 17]].tolist()
    assert {(hit["file"], hit["is_verbatim"]) for hit in hits} == {("chats.jsonl", False)}
