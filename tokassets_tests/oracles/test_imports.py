"""Files that other tools wrote import to the tokens that those tools read."""

import argparse
import difflib
import inspect
from itertools import pairwise

import numpy as np
import pytest

from tokassets.base.errors import DataError
from tokassets.tokenizers.decoding import text_decoder
from tokassets.tokenizers.engines.admission import hard_strings
from tokassets.tokenizers.frozen import Frozen, vocabulary
from tokassets_tests.exports.trainers import FAR, widen
from tokassets_tests.kit import said

pytestmark = pytest.mark.slow
TOKENIZERS = {"gpt2": "openai-community/gpt2", "smol": "HuggingFaceTB/SmolLM2-135M-Instruct"}
TEXTS = [inspect.getdoc(module) for module in (argparse, difflib, inspect, difflib.Differ)]


def frozen_of(project, name):
    project.write_recipe(tokenizers={name: TOKENIZERS[name]})
    return Frozen.of(project.graph().store, project.build()[f"tokenizer/{name}"].manifest)


def recipe(project, name, **source):
    project.write_recipe(
        tokenizers={name: TOKENIZERS[name]},
        sources={"old": source | {"tokenizer": name}},
        mixtures={"all": {"sources": ["old"], "shuffle": False}},
    )


def test_megatrons_builder_with_several_sequences_a_document(project):
    import torch
    from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder

    frozen, prefix = frozen_of(project, "smol"), str(project.folder / "old_text_document")
    tokenizer = vocabulary(frozen)
    for dtype in (np.uint16, np.int32):
        builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=dtype)
        for text in TEXTS:
            sequences = [tokenizer.encode(part).ids for part in text.split("\n\n")]
            sequences[-1].append(frozen.specials["eos"])
            for sequence in sequences:
                builder.add_item(torch.tensor(sequence))
            builder.end_document()
        builder.finalize(f"{prefix}.idx")
        theirs = IndexedDataset(prefix, mmap=False)
        edges = theirs.document_indices.tolist()
        expected = [np.concatenate(theirs[a:b]).tolist() for a, b in pairwise(edges)]
        recipe(project, "smol", path="old_text_document", format="megatron")
        assert not said(project.build()["tokens/smol/old"].findings)
        assert project.ids("mixture/all") == expected
    # Its ids all lie within GPT-2's larger vocabulary.
    recipe(project, "gpt2", path="old_text_document", format="megatron")
    with pytest.raises(
        DataError, match=r"old_text_document\.bin: .* not those of tokenizer 'gpt2'"
    ):
        project.build()
    texts = hard_strings(["<|im_start|>"])
    rows = [row.ids for row in tokenizer.encode_batch_fast(texts)]
    edges = np.cumsum([0, *map(len, rows)])
    decoded = text_decoder(frozen).decode(np.concatenate(rows).astype(np.uint16), edges)
    expected = tokenizer.decode_batch(rows, False)
    assert [str(text, "utf-8", "replace") for text in decoded] == expected
    assert [text_decoder(frozen).text(np.array(row, np.uint16)) for row in rows] == expected


@pytest.mark.parametrize("is_wide", [False, True], ids=["uint16", "uint32"])
def test_datatroves_tokenizer_with_a_mask(project, readers, is_wide):
    from datatrove.data import Document
    from datatrove.pipeline.tokens.tokenizer import DocumentTokenizer
    from datatrove.utils.dataset import DatatroveFileDataset

    file, folder = project.folder / "bytes/tokenizer.json", project.folder / "old"
    if is_wide:
        widen(file.parent)
    hidden = {"no_loss_ranges": [(2, 9)]}
    documents = [Document(text, str(n), metadata=hidden) for n, text in enumerate(TEXTS)]
    options = {"eos_token": "</s>", "save_loss_metadata": True, "shuffle_documents": False}
    step = DocumentTokenizer(str(folder), str(file), **options)
    step.token_size = width = 4 if is_wide else 2  # it counts the tokens, and `widen` adds none
    step.run(iter(documents))
    [data] = folder.glob("*.ds")
    length = data.stat().st_size // width - 1
    theirs = DatatroveFileDataset(str(data), length, width, return_positions=True)[0]
    starts = np.flatnonzero(theirs["positions"] == 0)[1:]
    project.write_recipe(
        sources={"old": {"path": "old", "format": "nanotron", "tokenizer": "bytes"}},
        mixtures={"all": {"sources": ["old"], "shuffle": False}},
    )
    project.build()
    expected = [ids.tolist() for ids in np.split(theirs["input_ids"].numpy(), starts)]
    assert len(expected) == len(TEXTS)
    assert (max(expected[0]) == FAR) == is_wide
    rows = project.rows("mixture/all")
    assert [row["input_ids"] for row in rows] == expected
    assert [row["labels"] for row in rows] == [[*i[:2], *[-100] * 7, *i[9:]] for i in expected]
