import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import processors

from tokassets.base.errors import DataError, RecipeError, TokassetsError
from tokassets.compute.pool import InlinePool
from tokassets.store.files import Store
from tokassets.tokenizers import stage
from tokassets.tokenizers.encoder import encode_long, text_encoder
from tokassets.tokenizers.engines.admission import hard_strings
from tokassets.tokenizers.freezing.revisions import resolve_revision
from tokassets.tokenizers.frozen import Frozen, Tokenizer, vocabulary
from tokassets.tokenizers.stage import admit_engine, freeze, request_for
from tokassets_tests.kit import said

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = [
    "the",
    " cat",
    "  ",
    "\n",
    "1234",
    "." * 7,
    "-" * 9,
    " é",
    "e\u0301",
    "汉字，",
    "🙂",
    "'s",
    " ",
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("repo", "engine", "dtype", "adds_bos"),
    [
        ("openai-community/gpt2", "fastokens", "uint16", False),
        ("EleutherAI/pythia-70m", "fastokens", "uint16", False),
        (SMOL, "fastokens", "uint16", False),
        ("FacebookAI/xlm-roberta-base", "words", "int32", True),
        ("google-t5/t5-small", "words", "uint16", False),
        ("google-bert/bert-base-uncased", "words", "uint16", False),
    ],
)
def test_ids_are_autotokenizers(frozen_of, repo, engine, dtype, adds_bos):
    from transformers import AutoTokenizer

    frozen, auto = frozen_of(repo), AutoTokenizer.from_pretrained(repo)
    assert admit_engine(frozen, Tokenizer(path=repo), InlinePool())[0] == engine
    assert (frozen.dtype, frozen.adds_bos, frozen.vocab_size) == (dtype, adds_bos, len(auto))
    assert frozen.specials["eos"] == auto.eos_token_id

    rng = random.Random(0)
    texts = hard_strings(auto.all_special_tokens)[::5]
    texts += ["".join(rng.choices(WORDS, k=k)) for k in [*range(100), 8000]]
    expected = auto(texts, add_special_tokens=False)["input_ids"]
    encoder = text_encoder(frozen, engine)
    encoded = encoder.encode(texts)
    rows = np.split(encoded.ids, np.cumsum(encoded.lengths)[:-1])
    assert [row.tolist() for row in rows] == expected

    def encode(parts):
        result = encoder.encode(parts)
        return result.ids, result.lengths

    assert encode_long(texts[-1], encode, part_characters=300).tolist() == expected[-1]
    saved = AutoTokenizer.from_pretrained(frozen.store.location(f"{frozen.folder}/pretrained"))
    assert saved(texts, add_special_tokens=False)["input_ids"] == expected
    assert saved("hi")["input_ids"] == auto("hi")["input_ids"]
    assert (saved.chat_template, saved.eos_token_id) == (auto.chat_template, auto.eos_token_id)


@pytest.mark.slow
def test_unigram_scores_survive_to_the_last_bit(frozen_of):
    from transformers import AutoTokenizer

    auto = AutoTokenizer.from_pretrained("google-t5/t5-small").backend_tokenizer
    loaded = vocabulary(frozen_of("google-t5/t5-small"))
    assert json.loads(loaded.to_str())["model"] == json.loads(auto.to_str())["model"]


@pytest.mark.slow
def test_loaders_that_disagree_are_noted(freeze_here):
    store, freeze_it = freeze_here
    auto, file = freeze_it(SMOL), freeze_it(SMOL, loader="file")
    assert ["`loader: file`" in note for note in auto.findings.notes] == [True]
    assert auto.findings.questions == said(file.findings) == []
    ids = [vocabulary(Frozen.of(store, one)).encode("a  12 b").ids for one in (auto, file)]
    assert ids[0] != ids[1]
    assert len(request_for(Tokenizer(path=SMOL), Path()).commit) == 40


def test_stored_truncation_padding_and_bos_do_not_apply(tiny_file, frozen_of):
    plain = frozen_of(tiny_file)
    backend = Backend.from_file(str(tiny_file))
    expected = backend.encode("the cat sat on the mat").ids
    backend.enable_truncation(2)
    backend.enable_padding(length=64)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    backend.save(str(tiny_file))
    frozen = frozen_of(tiny_file)
    assert (plain.adds_bos, frozen.adds_bos) == (False, True)
    assert frozen.text_key == plain.text_key
    for engine in ("fastokens", "reference"):
        ids = text_encoder(frozen, engine).encode(["the cat sat on the mat"]).ids
        assert ids.tolist() == expected


def test_markers(tiny_file, frozen_of):
    frozen = frozen_of(tiny_file)
    values = [None, "bos", "eos", "<|im_end|>", 7]
    assert [frozen.marker(value, "end_document") for value in values] == [None, 0, 1, 3, 7]
    tiny_file.with_name("tokenizer_config.json").unlink()
    for value in ("eos", "no such token", frozen.max_id + 1, -1):
        with pytest.raises(RecipeError, match=r"`end_document` is .* null"):
            frozen_of(tiny_file).marker(value, "end_document")


def test_keys_follow_what_decides_the_ids(tiny_file, frozen_of):
    template = tiny_file.with_name("chat.jinja")
    template.write_text("{{ messages[0].content }}")
    first = frozen_of(tiny_file, chat_template=str(template))
    template.write_text("{{ messages[1].content }}")
    edited = frozen_of(tiny_file, chat_template=str(template))
    given = frozen_of(tiny_file, chat_template=str(template), chat_template_args={"x": 1})
    assert first.text_key == edited.text_key == given.text_key
    assert len({first.chat_key, edited.chat_key, given.chat_key}) == 3
    assert frozen_of(tiny_file, engine="reference") == frozen_of(tiny_file)
    assert frozen_of(tiny_file, special_tokens_in_text="text").text_key != first.text_key
    tiny_file.write_text(tiny_file.read_text("utf-8").replace("eom_id", "eom_ix"), "utf-8")
    assert frozen_of(tiny_file).text_key != first.text_key


@pytest.mark.slow
def test_a_moved_folder_is_not_frozen_again(tiny_file, tmp_path, monkeypatch):
    settings, first, moved = Tokenizer(path="tokenizer.json"), tiny_file.parent, tmp_path / "moved"
    manifest, is_new = freeze(request_for(settings, first), Store(str(first / "store")))
    assert is_new
    shutil.move(first, moved)
    store = Store(str(moved / "store"))
    with monkeypatch.context() as patch:
        patch.setattr(stage, "LocalPool", None)
        assert freeze(request_for(settings, moved), store) == (manifest, False)
    store.write(f"{manifest.folder}/tokenizer.json", b"{}")
    with pytest.raises(DataError, match="damaged"):
        text_encoder(Frozen.of(store, manifest), "reference")
    assert freeze(request_for(settings, moved), store) == (manifest, True)


@pytest.mark.slow
def test_workers_import_nothing_heavy():
    code = (
        "import sys, tokassets.tokenizers.chat.encoder, tokassets.shards.stage;"
        "print({'transformers', 'torch', 'datasets', 'dagster'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_runs_decode_to_the_whole(tiny_file, frozen_of):
    frozen, rng = frozen_of(tiny_file), random.Random(1)
    for _ in range(100):
        text = "".join(rng.choices([*WORDS, "</s>"], k=12))
        ids = vocabulary(frozen).encode(text).ids
        runs = np.split(ids, sorted(rng.choices(range(len(ids) + 1), k=4)))
        texts = frozen.decode_runs(runs)
        assert (len(texts), "".join(texts)) == (5, text)
    runs = [vocabulary(frozen).encode(text).ids for text in ("the", " 汉", "</s>")]
    assert frozen.decode_runs(runs) == ["the", " 汉", "</s>"]


def test_mistakes_name_their_remedy(tiny_file, frozen_of):
    for path in ("./tokenizr", "a/b/c", "tokenizr.json"):
        with pytest.raises(RecipeError, match="no file or folder"):
            frozen_of(path)
    with pytest.raises(RecipeError, match="Cannot read the `chat_template`"):
        frozen_of(tiny_file, chat_template="missing.jinja")
    template = tiny_file.with_name("chat.jinja")
    template.write_text("a\n{% for %}")
    with pytest.raises(RecipeError, match="not valid Jinja at line 2"):
        frozen_of(tiny_file, chat_template=str(template))
    tiny_file.write_text("{}")
    with pytest.raises(RecipeError, match=r"is not a tokenizer\.json"):
        frozen_of(tiny_file)


def test_offline_a_revision_comes_from_the_cache(tmp_path, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    assert resolve_revision("me/model", "a" * 40) == "a" * 40
    with pytest.raises(TokassetsError, match="HF_HUB_OFFLINE"):
        resolve_revision("me/model", "main")
    (tmp_path / "models--me--model/refs").mkdir(parents=True)
    (tmp_path / "models--me--model/refs/main").write_text("b" * 40)
    assert resolve_revision("me/model", "main") == "b" * 40
