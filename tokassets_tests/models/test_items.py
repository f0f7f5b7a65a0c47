import json

import pytest

from tokassets.base.errors import DataError, RecipeError
from tokassets.compute.pool import InlinePool
from tokassets.models.items import read_texts
from tokassets.models.model import identify_model
from tokassets.models.questions import QuestionReader, question_of
from tokassets.models.settings import QuestionFields
from tokassets.shards.originals import listed_sources
from tokassets.sources.listing.inventory import take_inventory
from tokassets.sources.reader import Corpus
from tokassets.sources.settings import Source

GOOD = {"question": "Why?", "choices": ["x", "A", "z"], "answer": 2}


def corpus_of(folder, rows, **settings):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    source = Source(path=["rows.jsonl"], **settings)
    listing = take_inventory("quiz", source, folder, None, InlinePool())
    return Corpus("quiz", source, folder, listing.origin), listing.pieces


def read_questions(corpus, pieces):
    return QuestionReader({}).of_source("quiz", corpus, pieces)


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
    reader = QuestionReader({})
    assert len(reader.of_source("quiz", *corpus_of(tmp_path, rows, on_bad_row="skip"))) == 1
    assert reader.warnings == ["1 rows of 'quiz' are not questions, and were skipped."]


def test_a_label_is_never_taken_for_a_choice_or_an_index():
    arc = QuestionFields(choices="choices.text", answer="answerKey")
    row = {"question": "?", "choices": {"text": ["2", "3", "1"], "label": ["1", "2", "3"]}}
    assert [question_of(row | {"answerKey": key}, arc).answer for key in "123"] == [0, 1, 2]
    with pytest.raises(
        ValueError, match="`answerKey` is 'A'; it must be exactly one of its labels"
    ):
        question_of(row | {"answerKey": "A"}, arc)
    with pytest.raises(ValueError, match="no `answer`, only question, choices, answerKey"):
        question_of(row | {"answerKey": "1"}, QuestionFields())
    columns = {"question": "?", "A": "B", "B": "A", "answer": "A", "keys": ["B", "A"]}
    assert question_of(columns, QuestionFields(choices=["A", "B"])).answer == 0
    assert question_of(columns, QuestionFields(choices=["A", "B"], labels="keys")).answer == 1


def test_a_split_gives_its_own_questions_in_its_order(project):
    rows = [GOOD | {"question": f"q{n}", "answer": n % 3} for n in range(20)]
    project.write_rows("quiz.jsonl", [{"question": ""}, *rows])
    recipe = {
        "sources": {"quiz": {"path": "quiz.jsonl", "text": "question"}},
        "mixtures": {
            "m": {"sources": ["quiz"], "holdout": {"each_bucket": 6}, "unit": "documents"}
        },
    }
    project.write_recipe(**recipe)
    with project.runner() as runner:
        for key in runner.graph.stages:
            runner.build(key)
        mixture = runner.graph.stages["mixture/m"]
        stream = mixture.built().stream(mixture.store, "validation_all")
        found = QuestionReader({}).of_split(stream, listed_sources(runner.context, mixture))
    numbers = [int(bytes(ids[1:-1])) for ids in project.ids("mixture/m", "validation_all")]
    assert [(q.prompt, q.answer) for q in found] == [
        (f"Question: q{n}\nAnswer:", n % 3) for n in numbers
    ]
    for settings, problem in [
        ({"questions": "m/validation"}, "no such split; it has train, validation_all"),
        ({"text": "m/validation_web"}, "no such split; it has train, validation_all"),
        ({"questions": "m/train", "fields": {"quz": {}}}, "reads quiz, and not 'quz'"),
    ]:
        evaluations = {"e": {"models": ["a"]} | settings}
        project.write_recipe(**recipe, models={"a": {"path": "a"}}, evaluations=evaluations)
        with pytest.raises(RecipeError, match=problem):
            project.graph()
    evaluations = {"e": {"models": ["a"], "questions": "m/train", "text": "m/validation_all"}}
    project.write_recipe(**recipe, models={"a": {"path": "a"}}, evaluations=evaluations)
    inputs = project.graph().stage("evaluation/e").inputs
    assert [stage.key for stage in inputs] == ["model/a", "mixture/m"]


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
        return identify_model(name, "main", tmp_path, None).identity

    assert identity("a", b"1") == identity("b", b"1", b"state") != identity("c", b"2")
    with pytest.raises(RecipeError, match="Give the folder"):
        identify_model("a/model.safetensors", "main", tmp_path, None)
