"""The letters of a text do not depend on how a tokenizer cut it."""

import random
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from tokassets.decontamination.letters import Speller, folded, speller_of

TEXT = "Ünï “Straße”, ΟΔΟΣ—ﬁn 12½ ＡＢ！ 你好，世界。 Привет ## x_y 한글 किताब 😀 don’t\n"


@pytest.mark.parametrize(
    ("text", "letters"),
    [
        ("It's 2 O'Clock!\n", "its2oclock"),
        ("Straße STRASSE Ünï U\u0308", "strassestrasseuniu"),
        ("ΟΔΟΣ οδός", "οδοσοδοσ"),
        ("ılık İLİK", "ilikilik"),
        ("ﬁn\u00a0ＡＢ\u200b\u00ad１", "finab1"),
        ("你好，世界。「」❤\ufe0f", "你好世界"),
        ("किताब।", "किताब"),
    ],
)
def test_case_marks_and_spacing_go_in_any_script(text, letters):
    assert folded(text) == letters


def test_any_cut_of_the_bytes_gives_the_same_letters_and_leads_back_to_its_tokens():
    rng = random.Random(0)
    for _ in range(60):
        text = "".join(rng.choices(TEXT, k=40)) + "a"
        content = text.encode()
        cuts = sorted({0, len(content), *rng.choices(range(len(content)), k=30)})
        pieces = [content[start:stop] for start, stop in pairwise(cuts)]
        letters = Speller(pieces).letters(np.arange(len(pieces)))
        assert letters.text == folded(text).encode()
        place = rng.choice([n for n, character in enumerate(text) if folded(character)])
        start, stop = (len(folded(text[:n]).encode()) for n in (place, place + 1))
        first, last = (len(text[:n].encode()) for n in (place, place + 1))
        holders = [n for n in range(len(pieces)) if cuts[n] < last and cuts[n + 1] > first]
        assert letters.tokens(start, stop) == (holders[0], holders[-1] + 1)


def test_broken_bytes_and_no_letters_are_no_fault():
    speller = Speller([b"\xe2\x80", b"A", b" ", b"\xff"])
    assert speller.letters(np.array([0, 1, 3, 0])).text == b"\xe2\x80a\xff\xe2\x80"
    assert speller.letters(np.array([2, 2])).text == speller.letters(np.array([], int)).text == b""


@dataclass(frozen=True)
class Written:
    """As much of a frozen tokenizer as a speller reads."""

    content: str
    max_id: int
    specials_as_text = False

    def read_tokenizer(self):
        return self.content


def trained(family):
    common = {"vocab_size": 330, "special_tokens": ["<unk>", "<turn>"], "show_progress": False}
    if family == "byte-level":
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer, tokenizer.decoder = (
            pre_tokenizers.ByteLevel(),
            decoders.ByteLevel(),
        )
        trainer = trainers.BpeTrainer(
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), **common
        )
    elif family == "byte fallback":
        pieces = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "S", "▁S", "<turn>"]
        vocabulary = {piece: id_ for id_, piece in enumerate(pieces)}
        tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "S")], byte_fallback=True))
        tokenizer.normalizer = normalizers.Replace(" ", "▁")
        tokenizer.add_special_tokens(["<turn>"])
        return tokenizer
    elif family == "unigram":
        tokenizer = Tokenizer(models.Unigram())
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        trainer = trainers.UnigramTrainer(unk_token="<unk>", **common)
    elif family == "word ends":
        tokenizer = Tokenizer(models.BPE(end_of_word_suffix="</w>"))
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
        trainer = trainers.BpeTrainer(end_of_word_suffix="</w>", **common)
    else:
        tokenizer = Tokenizer(models.WordPiece(unk_token="<unk>"))
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        trainer = trainers.WordPieceTrainer(**common | {"vocab_size": 90})
    tokenizer.train_from_iterator([TEXT], trainer)
    return tokenizer


@pytest.mark.parametrize(
    "family", ["byte-level", "byte fallback", "unigram", "word ends", "pieces"]
)
def test_each_family_spells_the_letters_of_the_text(family):
    tokenizer = trained(family)
    tokenizer.add_tokens(["Ça va"])
    speller = speller_of(Written(tokenizer.to_str(), tokenizer.get_vocab_size() - 1))
    ids = np.array(tokenizer.encode(f"{TEXT}<turn>Ça va").ids)
    assert speller.letters(ids).text.decode() == folded(TEXT) + "cava"
    lacking = speller.letters(np.array(tokenizer.encode("Ж").ids, int)).text.decode()
    assert lacking == ("ж" if family.startswith("byte") else "")
