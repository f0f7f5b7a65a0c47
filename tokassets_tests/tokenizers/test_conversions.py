"""Tokenizers that come without a tokenizer.json, or with a wrong one."""

import io
import json
import random
from base64 import b64encode

import pytest
from huggingface_hub import constants
from tokenizers import Regex, models, pre_tokenizers
from tokenizers import Tokenizer as Backend

from tokassets.base.errors import RecipeError
from tokassets.compute.pool import InlinePool
from tokassets.tokenizers.encoder import text_encoder
from tokassets.tokenizers.frozen import Frozen, Tokenizer, vocabulary
from tokassets.tokenizers.stage import admit_engine
from tokassets_tests.kit import said

pytestmark = pytest.mark.slow  # each imports transformers

WORDS = ["river", "stone", "cloud", "tree", "light", "water", "field", "night", "<x>", "12"]
TEXTS = ["river stone", " river", "tree   light  ", "\tﬁeld é\n", "a<x>b <x>", "<x><0x41><x>", ""]
VERBATIM = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}


def write_sentencepiece(folder, **options):
    """Trains a model into `folder`, and returns it as its own library reads it."""
    from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

    rng, model = random.Random(0), io.BytesIO()
    lines = [" ".join(rng.choices(WORDS, k=8)) for _ in range(200)]
    defaults = {"model_type": "bpe", "byte_fallback": True, "hard_vocab_limit": False}
    SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        vocab_size=320,
        minloglevel=2,
        **defaults | options,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return SentencePieceProcessor(model_proto=model.getvalue())


def ids_of(frozen, texts):
    return [vocabulary(frozen).encode(text).ids for text in texts]


@pytest.mark.parametrize(
    "options",
    [
        {},
        VERBATIM,
        {"byte_fallback": False},
        {"user_defined_symbols": ["<x>"]},
        {"user_defined_symbols": ["<x>"], "add_dummy_prefix": False, **VERBATIM},
        {"user_defined_symbols": ["<x>"], "model_type": "unigram"},
    ],
)
def test_a_sentencepiece_model_gives_its_librarys_ids(tmp_path, frozen_of, options):
    library = write_sentencepiece(tmp_path, **options)
    for path in (tmp_path, tmp_path / "tokenizer.model"):
        frozen = frozen_of(path)
        assert ids_of(frozen, TEXTS) == library.encode(TEXTS)
        assert (frozen.specials["bos"], frozen.specials["eos"]) == (1, 2)
        assert frozen.decode(library.encode("river stone")) == "river stone"


def test_the_admitted_engine_and_the_pretrained_folder_give_them_too(tmp_path, freeze_here):
    from transformers import AutoTokenizer

    (store, freeze), library = freeze_here, write_sentencepiece(tmp_path, **VERBATIM)
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "chat_template": "hi"}
    config["added_tokens_decoder"] = {len(library): {"content": "<end>", "special": True}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    manifest, chosen = freeze(tmp_path), freeze(tmp_path, loader="file")
    [question] = manifest.findings.questions
    assert (chosen.folder, question.answered_by) == (manifest.folder, "loader")

    frozen, expected = Frozen.of(store, manifest), library.encode(TEXTS)
    engine = admit_engine(frozen, Tokenizer(path="x"), InlinePool())[0]
    encoded = text_encoder(frozen, engine).encode(TEXTS)
    assert encoded.ids.tolist() == [id_ for ids in expected for id_ in ids]
    saved = AutoTokenizer.from_pretrained(store.location(f"{frozen.folder}/pretrained"))
    assert saved([*TEXTS, "<end>"])["input_ids"] == [[1, *i] for i in [*expected, [len(library)]]]
    assert saved.chat_template == "hi"


def test_a_model_that_transformers_reads_rightly_keeps_its_pipeline(tmp_path, freeze_here):
    from transformers import AutoTokenizer

    store, freeze = freeze_here
    write_sentencepiece(tmp_path, add_dummy_prefix=False, **VERBATIM)
    manifest, auto = freeze(tmp_path), AutoTokenizer.from_pretrained(tmp_path).backend_tokenizer
    auto.post_processor = None
    assert Frozen.of(store, manifest).read_tokenizer() == auto.to_str()
    assert said(manifest.findings) == []


def test_a_class_that_numbers_the_pieces_anew_is_followed(tmp_path, freeze_here):
    store, freeze = freeze_here
    library = write_sentencepiece(tmp_path, model_type="unigram", byte_fallback=False)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "XLMRobertaTokenizer"}')
    manifest = freeze(tmp_path)
    expected = [id_ + 1 for id_ in library.encode("river stone")]
    assert ids_of(Frozen.of(store, manifest), ["river stone"]) == [expected]
    assert said(manifest.findings) == []


def test_offline_a_repository_needs_no_tokenizer_json(tmp_path, frozen_of, monkeypatch):
    commit = "a" * 40
    (files := tmp_path / "models--me--model/snapshots" / commit).mkdir(parents=True)
    (files / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nriver\nstone\n")
    (files / "config.json").write_text('{"model_type": "bert"}')
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    assert ids_of(frozen_of("me/model", revision=commit), ["river stone"]) == [[5, 6]]


def test_a_conversion_that_is_not_exact_says_so(tmp_path, freeze_here):
    # sentencepiece does not normalize a user's symbol.
    write_sentencepiece(tmp_path, user_defined_symbols=["ﬁ"])
    [question] = freeze_here[1](tmp_path / "tokenizer.model").findings.questions
    assert question.name == "converted_tokenizer" and "'ﬁ'" in question.problem


def test_files_that_cannot_be_converted_are_refused(tmp_path, frozen_of):
    write_sentencepiece(tmp_path, model_type="char")
    with pytest.raises(RecipeError, match="of characters"):
        frozen_of(tmp_path)
    (tmp_path / "tekken.json").write_text("{}")
    with pytest.raises(RecipeError, match="not a Tekken vocabulary"):
        frozen_of(tmp_path)


@pytest.mark.parametrize("lists_controls", [True, False])
def test_tekken_alone(tmp_path, frozen_of, lists_controls):
    pieces = [*(bytes([byte]) for byte in range(256)), b"ab", b"12", b" ab", b"cd"]
    content = {
        "config": {
            "pattern": r" ?\p{L}+|\p{N}|\s+|.",
            "default_vocab_size": 100 + len(pieces) - 1,  # which leaves out the last
            "default_num_special_tokens": 100,
        },
        "vocab": [{"rank": n, "token_bytes": b64encode(p).decode()} for n, p in enumerate(pieces)],
    }
    if lists_controls:
        controls = enumerate(["<unk>", "<s>", "</s>", "[INST]"])
        content["special_tokens"] = [{"rank": n, "token_str": token} for n, token in controls]
    (tmp_path / "tekken.json").write_text(json.dumps(content))
    for path in (tmp_path, tmp_path / "tekken.json"):
        frozen = frozen_of(path)
        expected = [3, 356, 358, *(100 + byte for byte in b"12cd")]
        assert ids_of(frozen, ["[INST]ab ab12cd"]) == [expected]
        assert (frozen.vocab_size, frozen.specials["eos"]) == (359, 2)


def test_transformers_warning_of_a_mistral_pattern_is_passed_on(tmp_path, freeze_here):
    store, freeze = freeze_here
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    filler = [f"<{n}>" for n in range(100_000)]  # transformers looks only at large vocabularies
    ids = {token: id_ for id_, token in enumerate([*letters, "12", *filler])}
    backend = Backend(models.BPE(ids, [("1", "2")]))
    words = pre_tokenizers.Split(Regex(r"\p{N}{1,3}"), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    backend.save(str(tmp_path / "tokenizer.json"))
    config = {"model_type": "mistral", "transformers_version": "4.50.0"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "TokenizersBackend"}')

    unsaid, kept, fixed = (freeze(tmp_path, fix_mistral_regex=fix) for fix in (None, False, True))
    assert ["`fix_mistral_regex: true`" in warning for warning in said(unsaid.findings)] == [True]
    assert (kept.folder, said(kept.findings), said(fixed.findings)) == (unsaid.folder, [], [])
    assert ids_of(Frozen.of(store, kept), ["12"]) == [[ids["12"]]]
    assert ids_of(Frozen.of(store, fixed), ["12"]) == [[ids["1"], ids["2"]]]
