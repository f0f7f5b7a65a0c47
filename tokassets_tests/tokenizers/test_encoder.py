import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import models, normalizers, trainers

from tokassets.compute.pool import InlinePool
from tokassets.tokenizers.encoder import (
    LONG_CHARACTERS,
    Audit,
    EngineMismatch,
    TextEncoder,
    encode_long,
    text_encoder,
)
from tokassets.tokenizers.engines.admission import ENGINES, REFERENCE, Engine
from tokassets.tokenizers.frozen import Tokenizer, vocabulary
from tokassets.tokenizers.stage import admit_engine

BOTH = pytest.mark.parametrize("engine", ["fastokens", REFERENCE])
WORDS = ["the", " cat", " sat", "  ", "\n\n", "123", "a" * 37, "汉字，", "🙂", "'s", "</s>", " "]


def prose(seed, words):
    return "".join(random.Random(seed).choices(WORDS, k=words))


@pytest.fixture
def tiny(tiny_file, frozen_of):
    return frozen_of(tiny_file)


@pytest.fixture
def plug_in(monkeypatch):
    """Makes the only fast engine one that changes each text before it encodes it."""

    def plug(name, change):
        def load(frozen):
            encode = ENGINES[REFERENCE].load(frozen)
            return lambda texts: encode([change(text) for text in texts])

        monkeypatch.delitem(ENGINES, "fastokens")
        monkeypatch.setitem(ENGINES, name, Engine("tokenizers", load, 1 << 20))

    return plug


@BOTH
def test_control_tokens_are_parsed_or_kept_and_counted(tiny_file, frozen_of, engine):
    for setting, count in (("parse", 2), ("text", 0)):
        frozen = frozen_of(tiny_file, special_tokens_in_text=setting)
        encoded = text_encoder(frozen, engine).encode(["a</s>b</s>", "", "</s"])
        assert encoded.ids.tolist().count(1) == count
        assert encoded.notes == {"control_tokens_in_text": 2}
        assert (frozen.decode(encoded.ids), encoded.lengths[1]) == ("a</s>b</s></s", 0)


@BOTH
def test_batching_and_threads_change_nothing(tiny, engine):
    texts = [prose(seed, seed * 3) for seed in range(200)]
    encoder = text_encoder(tiny, engine)
    with ThreadPoolExecutor(4) as threads:
        rows = list(threads.map(lambda text: encoder.encode([text]).ids.tolist(), texts))
    assert rows == [vocabulary(tiny).encode(text).ids for text in texts]
    whole = encoder.encode(texts)
    assert whole.ids.tolist() == [id_ for row in rows for id_ in row]
    assert whole.lengths.tolist() == list(map(len, rows))
    assert len(encoder.encode([]).ids) == 0


@pytest.mark.parametrize("seed", range(10))
def test_parts_give_the_ids_of_the_whole(tiny, seed):
    text, encode = prose(seed, 3000), ENGINES[REFERENCE].load(tiny)
    ids = encode_long(text, encode, part_characters=20 + 60 * seed)
    assert ids.tolist() == vocabulary(tiny).encode(text).ids


@pytest.mark.slow
@BOTH
def test_long_documents_are_whole_or_refused(tiny, engine):
    texts = ["the", "a" * 64_000_000, " the" * (LONG_CHARACTERS // 3), "a" * 3_000_000, " cat"]
    encoded = text_encoder(tiny, engine).encode(texts)
    assert list(encoded.refused) == [1]
    assert "without a break" in encoded.refused[1]
    assert encoded.lengths[1:4].tolist() == [0, LONG_CHARACTERS // 3, 3_000_000 // 4]
    assert tiny.decode(encoded.ids) == "".join([texts[0], *texts[2:]])


def test_a_text_that_the_engine_rejects_goes_to_the_reference(tiny, plug_in):
    plug_in("choosy", lambda text: 1 / 0 if "sat" in text else text)
    encoded = TextEncoder(tiny, "choosy").encode(["the cat", " sat", "\ud800", " on"])
    assert tiny.decode(encoded.ids) == "the cat sat on"
    assert (encoded.notes["reference_fallbacks"], list(encoded.refused)) == (1, [2])


@pytest.mark.slow
@pytest.mark.parametrize("rare", ["\U0001e4d0", "\r\n\r\n", "<|eom_id|>"], ids=ascii)
def test_the_probe_catches_a_wrong_engine(tiny, plug_in, rare):
    plug_in(f"wrong on {rare!a}", lambda text: text.replace(rare, "?"))
    engine, reason = admit_engine(tiny, Tokenizer(path="tiny"), InlinePool())
    assert engine == REFERENCE
    assert "differs from the reference" in reason


@pytest.mark.slow
def test_a_verdict_is_remembered(tiny):
    verdict = admit_engine(tiny, Tokenizer(path="tiny"), InlinePool())
    assert verdict[0] == "fastokens"
    assert admit_engine(tiny, Tokenizer(path="tiny"), None) == verdict
    assert admit_engine(tiny, Tokenizer(path="tiny", engine="reference"), None)[0] == REFERENCE


@pytest.mark.parametrize("words", [20, 2_000, 30_000])
def test_the_audit_catches_a_wrong_engine(tiny, plug_in, words):
    plug_in("wrong", lambda text: text.replace("cat", "cut"))
    encoder, texts = TextEncoder(tiny, "wrong"), [prose(0, words) + " cat"]
    with pytest.raises(EngineMismatch, match="wrong and the reference"):
        Audit(encoder).check(texts, encoder.encode(texts))


def test_the_audit_reads_the_ids_that_were_produced(tiny):
    encoder, texts = text_encoder(tiny, "fastokens"), [prose(0, 1000)]
    encoded = encoder.encode(texts)
    encoded.ids = np.delete(encoded.ids, slice(None, None, 9))
    with pytest.raises(EngineMismatch):
        Audit(encoder).check(texts, encoded)


def test_the_audit_passes_a_right_engine_for_a_thousandth(tiny):
    encoder = text_encoder(tiny, "fastokens")
    audit, texts = Audit(encoder), [prose(seed, seed * 9) for seed in range(200)]
    encoded = encoder.encode(texts)
    for _ in range(50):
        audit.check(texts, encoded)
    assert 0.001 <= audit.characters_checked / (50 * sum(map(len, texts))) < 0.0015


def test_parts_are_exact_for_bpe_that_never_splits_words(tmp_path, frozen_of):
    backend = Backend(models.BPE())  # in the manner of Llama 2, but its merges even cross spaces
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    trainer = trainers.BpeTrainer(vocab_size=150, show_progress=False)
    backend.train_from_iterator([prose(seed, 30) for seed in range(50)], trainer)
    backend.save(str(tmp_path / "tokenizer.json"))
    encode = ENGINES[REFERENCE].load(frozen_of(tmp_path / "tokenizer.json"))
    for seed in range(5):
        text = prose(seed, 3000)
        assert encode_long(text, encode, part_characters=100).tolist() == backend.encode(text).ids
