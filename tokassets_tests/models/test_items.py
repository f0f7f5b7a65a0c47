import json

import pytest

from tokassets.core.errors import DataError, RecipeError
from tokassets.core.pool import InlinePool
from tokassets.models.items import read_questions, read_texts
from tokassets.models.model import pin_model
from tokassets.sources.inventory import pin_source
from tokassets.sources.reader import Corpus
from tokassets.sources.settings import Source

GOOD = {"question": "Why?", "choices": ["x", "A", "z"], "answer": 2}


def corpus_of(folder, rows, **settings):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    source = Source(path=["rows.jsonl"], **settings)
    listing = pin_source("quiz", source, folder, None, InlinePool())
    return Corpus("quiz", source, folder, listing.origin), listing.pieces


def test_an_answer_is_an_index_a_text_or_a_letter(tmp_path):
    rows = [GOOD | {"answer": answer} for answer in (2, "x", "C", "A")]
    questions = read_questions(*corpus_of(tmp_path, rows))
    assert [question.answer for question in questions] == [2, 0, 2, 1]
    assert questions[0].prompt == "Question: Why?\nAnswer:"


@pytest.mark.parametrize(
    "fault",
    [
        {"answer": 3},
        {"answer": -1},
        {"answer": True},
        {"answer": "D"},
        {"answer": None},
        {"choices": "xyz"},
        {"choices": ["x", "", "z"]},
        {"question": " "},
    ],
)
def test_a_bad_question_is_named_by_line_or_skipped(tmp_path, fault):
    rows = [GOOD, GOOD | fault]
    with pytest.raises(DataError, match=rf"rows\.jsonl, line 2: .*`{next(iter(fault))}`"):
        read_questions(*corpus_of(tmp_path, rows))
    assert len(read_questions(*corpus_of(tmp_path, rows, on_bad_row="skip"))) == 1


def test_nothing_to_score_is_an_error(tmp_path):
    with pytest.raises(DataError, match="no questions"):
        read_questions(*corpus_of(tmp_path, [GOOD], keep={"question": ["How?"]}))
    with pytest.raises(DataError, match="no text in the field 'text'"):
        read_texts(*corpus_of(tmp_path, [{"text": ""}]))


def test_a_model_folder_is_pinned_by_content_and_not_by_place(tmp_path):
    def identity(name, weights, other=b""):
        (tmp_path / name).mkdir()
        (tmp_path / name / "model.safetensors").write_bytes(weights)
        (tmp_path / name / "optimizer.pt").write_bytes(other)
        return pin_model(name, "main", tmp_path, None).identity

    assert identity("a", b"1") == identity("b", b"1", b"state") != identity("c", b"2")
    with pytest.raises(RecipeError, match="Give the folder"):
        pin_model("a/model.safetensors", "main", tmp_path, None)
