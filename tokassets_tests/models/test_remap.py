import json

import pytest

from tokassets.base.errors import DataError, RecipeError
from tokassets.models.settings import Remap
from tokassets_tests.models.tiny import SENTENCES, make_model, save_model

pytestmark = pytest.mark.slow

HEADS = [("gpt2", True), ("qwen3", True), ("llama", False), ("phi", False)]


def remapped(folder, parent, tokenizer, donor=None, **settings):
    from tokassets.models.pretrained import load_model
    from tokassets.models.remap import remap

    tokenizer.save_pretrained(folder / "tokenizer")
    if donor:
        settings |= {"method": "ridge", "donor": "teacher"}
    remap(parent, folder / "tokenizer", donor, Remap(tokenizer="new", **settings), folder / "out")
    report = json.loads((folder / "out/remap_report.json").read_text())
    return load_model(folder / "out", "auto"), report


@pytest.mark.parametrize(("kind", "tied"), HEADS)
def test_its_own_tokenizer_leaves_the_logits_unchanged(tmp_path, old_tokenizer, kind, tied):
    import torch

    parent = save_model(tmp_path / "parent", kind, old_tokenizer, tied=tied, padding=8)
    model, report = remapped(tmp_path, parent, old_tokenizer, shrink=0.5)
    ids = torch.tensor([old_tokenizer.encode(SENTENCES[0])])
    before = make_model(kind, old_tokenizer, tied=tied, padding=8)
    assert torch.equal(model(ids).logits, before(ids).logits)
    assert report["rows_by_rule"]["same_token"] == len(old_tokenizer)
    assert (report["tied"], report["warnings"]) == (tied, [])


@pytest.mark.parametrize(("kind", "tied"), HEADS)
def test_shared_tokens_keep_their_logits_at_new_ids(
    tmp_path, old_tokenizer, new_tokenizer, kind, tied
):
    import torch

    before = make_model(kind, old_tokenizer, tied=tied, padding=8)
    if before.lm_head.bias is not None:
        torch.nn.init.normal_(before.lm_head.bias)
    before.save_pretrained(tmp_path / "parent")
    old_tokenizer.save_pretrained(tmp_path / "parent")
    model, _ = remapped(tmp_path, tmp_path / "parent", new_tokenizer)

    shared = sorted(old_tokenizer.get_vocab().keys() & new_tokenizer.get_vocab().keys())
    old_ids, new_ids = (t.convert_tokens_to_ids(shared) for t in (old_tokenizer, new_tokenizer))
    assert old_ids != new_ids
    torch.testing.assert_close(
        model(torch.tensor([new_ids[-20:]])).logits[..., new_ids],
        before(torch.tensor([old_ids[-20:]])).logits[..., old_ids],
    )
    last = len(new_tokenizer) - 1
    pieces = old_tokenizer.encode(new_tokenizer.decode([last]))
    assert len(pieces) > 1
    for part in ("get_input_embeddings", "get_output_embeddings"):
        old_rows, new_rows = (getattr(m, part)().weight for m in (before, model))
        assert len(new_rows) == len(new_tokenizer)
        torch.testing.assert_close(new_rows[last], old_rows[pieces].mean(dim=0))
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == tied


def test_the_folder_generates_with_the_new_special_ids(tmp_path, old_tokenizer, new_tokenizer):
    from transformers import AutoTokenizer

    parent = save_model(tmp_path / "parent", "qwen3", old_tokenizer)
    model, report = remapped(tmp_path, parent, new_tokenizer, special_tokens={"<s>": "<|end|>"})
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.get_vocab() == new_tokenizer.get_vocab()
    for config in (model.config, model.generation_config):
        assert (config.bos_token_id, config.eos_token_id) == (0, 2)
    assert report["special_tokens"] == {"<s>": "<|end|>", "</s>": "<|end|>"}
    prompt = tokenizer("The cat", return_tensors="pt")
    generated = model.generate(**prompt, min_new_tokens=4, max_new_tokens=4)
    assert generated.shape[1] == prompt["input_ids"].shape[1] + 4


def test_ridge_fits_embeddings_and_head_apart(tmp_path, old_tokenizer, new_tokenizer):
    parent = save_model(tmp_path / "parent", "llama", old_tokenizer, tied=False)
    donor = save_model(tmp_path / "donor", "gpt2", new_tokenizer, seed=1)
    _, report = remapped(tmp_path, parent, new_tokenizer, donor)
    shared = report["rows_by_rule"]["same_token"]
    assert {part: fit["shared_rows"] for part, fit in report["ridge"].items()} == {
        "embeddings": shared,
        "head": shared,
    }
    with pytest.raises(RecipeError, match="'teacher' does not have the vocabulary"):
        remapped(tmp_path, parent, new_tokenizer, parent)


def test_a_folder_that_is_not_a_whole_model_is_refused(tmp_path, old_tokenizer):
    from tokassets.models.pretrained import adopt

    with pytest.raises(DataError, match="Cannot load"):
        adopt(str(tmp_path), None, tmp_path / "out")
    model = make_model("gpt2", old_tokenizer, tied=False)
    model.save_pretrained(tmp_path / "bare")
    with pytest.raises(DataError, match="tokenizer"):
        adopt(str(tmp_path / "bare"), None, tmp_path / "out")
    model.transformer.save_pretrained(tmp_path / "headless")
    old_tokenizer.save_pretrained(tmp_path / "headless")
    with pytest.raises(DataError, match=r"no weights for lm_head\.weight"):
        adopt(str(tmp_path / "headless"), None, tmp_path / "out")
