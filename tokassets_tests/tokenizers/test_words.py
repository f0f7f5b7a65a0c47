import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, trainers
from tokenizers import pre_tokenizers as pre

from tokassets.tokenizers import engines
from tokassets.tokenizers.engines import WordCache

ATOMS = [
    *["the", "Cat", "new", "NEW", "york", "12", ".", "'s", "汉字", "é", "\u0301", "ﬁ", "▁", "##"],
    *[" ", " ", "  ", "\n", "\r\n", "\t", "\x0b", "\x0c", "\x1c", "\x1f", "\x85", "\xa0", "\x00"],
    *["\u0600", "\u200b", "\u3000", "🙂"],
]
SPELLED = ["<s>", "<S>", "＜s＞", "new york", "New  York", "a b", "cat"]
NORMALIZERS = {
    "none": None,
    "bert": normalizers.BertNormalizer(),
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
}
MODELS = {
    "wordpiece": (lambda: models.WordPiece(unk_token="?"), trainers.WordPieceTrainer, {}),
    "unigram": (models.Unigram, trainers.UnigramTrainer, {"unk_token": "?"}),
    "bpe": (lambda: models.BPE(unk_token="?", fuse_unk=True), trainers.BpeTrainer, {}),
}


def texts_of(seed, atoms):
    rng = random.Random(seed)
    return ["".join(rng.choices(atoms, k=rng.randrange(14))) for _ in range(400)]


def trained(model="wordpiece", cut="bert", normalizer="none"):
    make, trainer, more = MODELS[model]
    reference = Tokenizer(make())
    reference.normalizer, reference.pre_tokenizer = NORMALIZERS[normalizer], CUTS[cut]
    settings = trainer(vocab_size=90, special_tokens=["?"], show_progress=False, **more)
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


def rows_of(cache, texts):
    ids, lengths = cache.encode(texts)
    return [row.tolist() for row in np.split(ids, np.cumsum(lengths)[:-1])]


@pytest.mark.parametrize("normalizer", NORMALIZERS)
@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("model", MODELS)
def test_ids_are_the_references(model, cut, normalizer):
    reference = trained(model, cut, normalizer)
    cache, texts = WordCache(reference), texts_of(1, ATOMS + SPELLED)
    for reference.encode_special_tokens in (False, True):
        assert rows_of(cache, texts) == [reference.encode(text).ids for text in texts]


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
        WordCache(reference)


def test_a_word_is_encoded_once(monkeypatch):
    asked, packed = [], engines._packed
    monkeypatch.setattr(
        engines, "_packed", lambda t, texts: asked.extend(texts) or packed(t, texts)
    )
    cache = WordCache(trained())
    cache.encode(["the york the", "york\n12"])
    cache.encode(["12 the"])
    assert sorted(asked) == ["12", "the", "york"]


def test_a_full_cache_starts_again_under_threads(monkeypatch):
    monkeypatch.setattr(engines, "CACHE_BYTES", 2000)
    reference, texts = trained(), texts_of(2, ATOMS)
    cache = WordCache(reference)
    with ThreadPoolExecutor(4) as threads:
        rows = list(threads.map(lambda text: rows_of(cache, [text])[0], texts))
    assert rows == [reference.encode(text).ids for text in texts]
    assert len(cache._known) < 60 < len({word for text in texts for word in text.split()})
