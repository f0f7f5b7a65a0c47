import json
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, trainers
from tokenizers import pre_tokenizers as pre

from tokassets.tokenizers.engines import words
from tokassets.tokenizers.engines.admission import metaspace_engine, words_engine
from tokassets.tokenizers.engines.normalizing import Normalizer
from tokassets.tokenizers.engines.words import by_words
from tokassets.tokenizers.frozen import vocabulary

ATOMS = [
    *["the", "Cat", "new", "NEW", "york", "12", ".", "'s", "汉字", "é", "\u0301", "ﬁ", "▁", "##"],
    *[" ", " ", "  ", "\n", "\r\n", "\t", "\x0b", "\x0c", "\x1c", "\x1f", "\x85", "\xa0", "\x00"],
    *["\r", "\x7f", "_", "=", "\u0338", "\u0323", "\u200d", "\u2028", "İ", "ΟΣ", "’", "\ufffd"],
    *["Of a sentence, in plain ASCII", "long" * 30, "\u0600", "\u200b", "\u3000", "🙂"],
]
SPELLED = ["<s>", "<S>", "＜s＞", "new york", "New  York", "a b", "cat"]
NORMALIZERS = {
    "none": None,
    "bert": normalizers.BertNormalizer(),
    "composing": normalizers.Sequence(
        [normalizers.BertNormalizer(strip_accents=False), normalizers.NFKC()]
    ),
    "across words": normalizers.Sequence(
        [
            normalizers.NFKC(),
            normalizers.Lowercase(),
            normalizers.Replace(Regex(r" {2,}"), " "),
            normalizers.Replace("the cat", "12"),
            normalizers.Strip(),
            normalizers.Prepend("."),
        ]
    ),
}
CUTS = {
    "bert": pre.BertPreTokenizer(),
    "whitespace": pre.Sequence([pre.Whitespace(), pre.Digits(individual_digits=True)]),
    "metaspace": pre.Sequence([pre.WhitespaceSplit(), pre.Punctuation(), pre.Metaspace()]),
    "t5": pre.Sequence([pre.WhitespaceSplit(), pre.Metaspace()]),
    "unmarked": pre.Sequence([pre.WhitespaceSplit(), pre.Metaspace(prepend_scheme="never")]),
}
MODELS = {
    "wordpiece": (lambda: models.WordPiece(unk_token="?"), trainers.WordPieceTrainer, {}),
    "unigram": (models.Unigram, trainers.UnigramTrainer, {"unk_token": "?"}),
    "bpe": (lambda: models.BPE(unk_token="?", fuse_unk=True), trainers.BpeTrainer, {}),
}


def texts_of(seed, atoms, count=200):
    rng = random.Random(seed)
    return ["".join(rng.choices(atoms, k=rng.randrange(14))) for _ in range(count)]


def trained(model="wordpiece", cut=CUTS["bert"], normalizer="none"):
    make, trainer, more = MODELS[model]
    reference = Tokenizer(make())
    reference.normalizer, reference.pre_tokenizer = NORMALIZERS[normalizer], cut
    settings = trainer(vocab_size=120, special_tokens=["?"], show_progress=False, **more)
    reference.train_from_iterator(texts_of(0, ATOMS[:-1]), settings)
    reference.add_special_tokens([AddedToken("<s>", lstrip=True, normalized=False)])
    reference.add_tokens(
        [
            AddedToken("New York", normalized=True),
            AddedToken("a b", normalized=False, rstrip=True),
            AddedToken("cat", single_word=True),
        ]
    )
    return reference


def rows_of(encode, texts):
    ids, lengths = encode(texts)
    return [row.tolist() for row in np.split(ids, np.cumsum(lengths)[:-1])]


def require_same_ids(engine, reference):
    encode, texts = engine(reference), texts_of(1, ATOMS + SPELLED)
    for reference.encode_special_tokens in (False, True):
        assert rows_of(encode, texts) == [reference.encode(text).ids for text in texts]
    for few in (["", ""], [" "], ["\x00", "a"], ["<s>", "", "<s>"]):
        assert rows_of(encode, few) == [reference.encode(text).ids for text in few]


@pytest.mark.slow
@pytest.mark.parametrize("normalizer", NORMALIZERS)
@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("model", MODELS)
def test_ids_are_the_references(model, cut, normalizer):
    require_same_ids(words_engine, trained(model, CUTS[cut], normalizer))


@pytest.mark.parametrize("seed", range(10))
def test_unigram_breaks_ties_as_in_the_whole_word(seed):
    """A score that sums round, as XLM-RoBERTa has some, moves the ties that follow it."""
    rng = random.Random(seed)
    pieces = ["▁", "▁a", "a", "b", "ab", ".", "..", "...", "-", "--", "=", "=-", "<", ">", "u"]
    scores = {piece: -rng.randrange(1 << 22, 1 << 24) / (1 << 20) for piece in pieces}
    scores |= {piece: -rng.uniform(4, 8) for piece in rng.sample(pieces, seed % 4)}
    model = models.Unigram([("<u>", 0.0), ("z", -20.0), *scores.items()], unk_id=0)
    reference = Tokenizer(model)
    reference.pre_tokenizer = CUTS["t5"]
    texts = texts_of(seed, [*pieces[2:], "." * 5, "-" * 7, "{", "<u>", " "], 1000)
    assert rows_of(words_engine(reference), texts) == [reference.encode(text).ids for text in texts]


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize(
    ("scheme", "normalizer"),
    [("first", "none"), ("never", "none"), ("always", "composing"), ("always", "across words")],
)
def test_a_metaspace_bpe_gets_the_references_ids(scheme, normalizer, split):
    reference = trained("bpe", pre.Metaspace(prepend_scheme=scheme, split=split), normalizer)
    content = json.loads(reference.to_str())
    pieces = content["model"]["vocab"]
    pieces |= {f"<0x{byte:02X}>": len(pieces) + byte for byte in range(256)}
    content["model"]["byte_fallback"] = True
    require_same_ids(metaspace_engine, Tokenizer.from_str(json.dumps(content)))


@pytest.mark.parametrize(
    ("model", "cut", "normalizer"),
    [
        ("unigram", pre.Metaspace(), "none"),
        ("bpe", CUTS["t5"], "none"),
        ("bpe", pre.Metaspace(prepend_scheme="first"), "bert"),
    ],
)
def test_other_uses_of_metaspace_are_refused(model, cut, normalizer):
    with pytest.raises(ValueError, match=r"Metaspace step|first word"):
        metaspace_engine(trained(model, cut, normalizer))


@pytest.mark.slow
@pytest.mark.parametrize("repo", ["google-t5/t5-small", "google-bert/bert-base-uncased"])
def test_published_tokenizers_get_the_references_text_and_ids(frozen_of, repo):
    reference, texts = vocabulary(frozen_of(repo)), texts_of(3, [*ATOMS, "[SEP]", "</s>"], 3000)
    normalized = [reference.normalizer.normalize_str(text).encode() for text in texts]
    assert list(map(Normalizer(reference), texts)) == normalized
    assert rows_of(words_engine(reference), texts) == [reference.encode(text).ids for text in texts]


@pytest.mark.parametrize(
    "cut",
    [
        None,
        pre.Sequence([]),
        pre.Metaspace(),
        pre.ByteLevel(),
        pre.Sequence([pre.Metaspace(), pre.WhitespaceSplit()]),
        pre.Sequence([pre.WhitespaceSplit(), pre.Metaspace(prepend_scheme="first")]),
        pre.Sequence([pre.WhitespaceSplit(), pre.UnicodeScripts()]),
    ],
)
def test_a_tokenizer_that_may_see_across_words_is_refused(cut):
    reference = trained()
    reference.pre_tokenizer = cut
    with pytest.raises(ValueError, match="neighbours"):
        by_words(reference)


def test_a_word_is_encoded_once(monkeypatch):
    asked, cache = [], by_words(trained())
    monkeypatch.setattr(cache, "_ask", lambda new: asked.extend(new) or [b""] * len(new))
    cache.encode([b"the york the", b"york\n12"])
    cache.encode([b"12 the"])
    assert sorted(asked) == [b"12", b"the", b"york"]


def test_a_full_cache_starts_again_under_threads(monkeypatch):
    monkeypatch.setattr(words, "CACHE_BYTES", 2000)
    reference, texts = trained(), texts_of(2, ATOMS)
    cache = by_words(reference)
    with ThreadPoolExecutor(4) as threads:
        rows = list(threads.map(lambda text: rows_of(cache.encode, [text.encode()])[0], texts))
    assert rows == [reference.encode(text).ids for text in texts]
    assert len(cache._known) < 60 < len({word for text in texts for word in text.split()})
