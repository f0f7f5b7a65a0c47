"""`dataset.trace`, and chats in fixed blocks."""

import random

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from tokassets import open_dataset
from tokassets.base.errors import RecipeError
from tokassets.reading import characters
from tokassets_tests.kit import BOS, EOS, chat, texts

ALPHABET = "ab  é中文🙂"


def test_every_position_leads_to_its_character(project):
    rng = random.Random(0)
    rows = ["", *("".join(rng.choices(ALPHABET, k=rng.randint(1, 20))) for _ in range(6))]
    rows.insert(3, "")
    project.write_rows("a.jsonl", rows)
    project.write_recipe(
        sources={"a": {"path": "a.jsonl"}},
        mixtures={"m": {"sources": ["a"], "begin_document": "bos"}},
        packings={"p": {"from": "m", "seq_len": 16, "begin_block": "<pad>"}},
    )
    project.build()
    dataset = open_dataset(project.recipe, "packed/p")
    dataset.set_epoch(1)
    places = np.random.default_rng(0).permutation(16 * len(dataset))
    blocks = project.ids("packed/p", epoch=1)
    for place, hit in zip(places, dataset.trace(places // 16, places % 16), strict=True):
        assert (hit["position"], hit["token"]) == (place % 16, blocks[place // 16][place % 16])
        if hit["token"] > 255:
            assert hit["character_start"] is None
            continue
        text, byte = rows[hit["row"]], hit["document_start"] + hit["position"] - hit["start"] - 1
        at = [n for n, character in enumerate(text) for _ in character.encode()][byte]
        assert (hit["character_start"], hit["character_stop"]) == (at, at + 1)
        assert hit["token_text"] == text[at] and hit["is_verbatim"]
    command = project.json("trace", "packed/p", 2, "--epoch", 1)
    for span, own in zip(command, dataset.trace(2), strict=True):
        del span["fields"]
        assert span.items() <= own.items()
    [whole] = open_dataset(project.recipe, "mixture/m").trace(0)
    assert (whole["character_start"], whole["character_stop"]) == (0, len(rows[whole["row"]]))
    with pytest.raises(IndexError, match="row 0 has positions 0 to 15, not 16"):
        dataset.trace(0, [3, 16])

    span = dataset._row(2).spans[-1:]
    [(place, _)] = characters._characters(dataset._stream().table, span, "another text", [(0, 1)])
    assert not place["is_verbatim"]


@pytest.mark.parametrize("falls_back", [False, True])
def test_tokens_that_cut_characters_have_the_tokenizers_own_offsets(monkeypatch, falls_back):
    rng = random.Random(1)
    samples = ["a" + "".join(rng.choices(ALPHABET, k=30)) for _ in range(20)]
    if falls_back:  # as SentencePiece models are
        pieces = ["▁", "a", "b", "中", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
        vocabulary = {piece: n for n, piece in enumerate(pieces)}
        tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
        tokenizer.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    else:
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.train_from_iterator(
            samples, trainers.BpeTrainer(vocab_size=24, show_progress=False)
        )
    monkeypatch.setattr(characters, "vocabulary", lambda _: tokenizer)
    for text in samples:
        encoded = tokenizer.encode(text)
        for first in range(len(encoded)):
            whole, edges = characters.character_edges(None, encoded.ids, first, len(encoded))
            found = [(edges[n][0], edges[n + 1][1]) for n in range(first, len(encoded))]
            assert (whole, found) == (text, encoded.offsets[first:])


def test_chats_are_cut_into_fixed_blocks_only_if_every_token_counts(project):
    project.write_rows("a.jsonl", [chat(text, "r") for text in texts(1, 9, 5, 30)])
    packing = {"from": "m", "seq_len": 16, "method": "concat", "shuffle": False}
    recipe = {
        "mixtures": {"m": {"sources": ["a"]}},
        "packings": {"p": packing | {"begin_block": "bos", "separator": "eos"}},
        "exports": {"sae": {"from": "p", "format": "huggingface"}},
    }
    source = {"path": "a.jsonl", "chat": "messages"}
    project.write_recipe(sources={"a": source}, **recipe)
    with pytest.raises(RecipeError, match=r"would cut chats.* source 'a' `train_on: all`"):
        project.graph()
    project.write_recipe(sources={"a": source | {"train_on": "all"}}, **recipe)
    project.build()
    blocks = project.ids("packed/p")
    assert {(len(block), block[0]) for block in blocks} == {(16, BOS)}
    cut = [id_ for block in blocks for id_ in block[1:] if id_ != EOS]
    whole = [id_ for ids in project.ids("mixture/m") for id_ in ids if id_ != EOS]
    assert cut == whole[: len(cut)] and len(whole) - len(cut) < 16
    manifest = project.graph().stage("huggingface/sae").built()
    [(names, test)] = manifest.content_tests()
    assert test([project.path("huggingface/sae") / name for name in names]) is None
