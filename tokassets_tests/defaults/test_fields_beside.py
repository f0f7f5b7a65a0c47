"""A field that the recipe does not name is asked about if it may change what is trained."""

from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tokassets.base.errors import DataError
from tokassets.sources.formats.base import SOURCE_FORMATS
from tokassets_tests.defaults.small import texts_in, trained, write
from tokassets_tests.defaults.test_chats_and_markers import trained_parts
from tokassets_tests.kit import EOS, chat, warnings_of

pytestmark = pytest.mark.slow

IDS, CHATS = {"ids": "ids", "tokenizer": "bytes"}, {"chat": "messages"}
PROMPTS = [b"Add one and " + b"two " * n + b"\nA:" for n in range(6)]


@pytest.fixture(params=["jsonl", "parquet"])
def given(request, project):
    """Writes rows in either format, and a recipe of them."""

    def write_rows(rows, source):
        if request.param == "parquet":
            (project.folder / "data").mkdir()
            pq.write_table(pa.Table.from_pylist(rows), project.folder / "data/a.parquet")
        write(project, rows if request.param == "jsonl" else None, source)

    return write_rows


def exchanges(beside):
    return [{"ids": [*prompt, *b"three", EOS], **beside(len(prompt))} for prompt in PROMPTS]


@pytest.mark.parametrize(
    ("name", "beside"),
    [
        ("k", lambda n: {"k": n}),
        ("n_ctx", lambda n: {"n_ctx": float(n)}),
        ("meta.cut", lambda n: {"meta": {"cut": n}}),
        ("n_target", lambda n: {"n_target": 6}),
        ("start", lambda n: {"start": [*PROMPTS[(n - len(PROMPTS[0])) // 4]]}),
    ],
)
def test_a_prompts_length_by_any_name_is_asked_about_and_then_used(project, given, name, beside):
    given(exchanges(beside), IDS)
    project.answer(f"labels: {name}")
    assert trained_parts(project) == ["three"] * len(PROMPTS)


@pytest.mark.parametrize(
    "beside",
    [
        lambda n: {"x": ["user"] * n + ["assistant"] * 6},
        lambda n: {"x": [1] * n + [2] * 6},
        lambda n: {"x": [[4, 6], [n, n + 6]]},
        lambda n: {"x": [{"from": n, "to": n + 5}]},
        lambda n: {"x": 6},
    ],
)
def test_roles_spans_and_a_replys_length_are_asked_about(project, given, beside):
    given(exchanges(beside), IDS)
    project.answer("labels: false")
    assert texts_in(project)[0] == f"{PROMPTS[0].decode()}three"


def test_counts_and_tags_beside_ids_are_no_masks(project, given):
    given(exchanges(lambda n: {"words": n // 4 + 1, "size": n + 6, "id": n, "tags": ["a"]}), IDS)
    assert "`id`" in project.questions()["mask"]  # by its values, and not by its name
    project.folder.joinpath("data").rename(project.folder / "old")
    given(exchanges(lambda n: {"words": n // 4 + 1, "size": n + 6, "tags": ["a", "b"]}), IDS)
    assert len(trained(project)) == len(PROMPTS)


def test_rows_after_the_first_of_a_columnar_file_keep_their_ids(project):
    rows = [{"ids": [*b"row %d" % n, EOS], "id": 10**6 + n, "tags": ["a"]} for n in range(700)]
    (project.folder / "data").mkdir()
    pq.write_table(pa.Table.from_pylist(rows), project.folder / "data/a.parquet")
    write(project, source=IDS)
    assert trained(project) == [f"row {n}" for n in range(700)]


@pytest.mark.parametrize(
    ("row", "labels", "name"),
    [
        ({"ids": [*b"qa", *[EOS] * 4], "n": 1}, "n", "trailing_padding"),
        ({"ids": [*[EOS] * 4, *b"qa", EOS]}, False, "trailing_padding"),
        ({"ids": [*[EOS] * 4, *b"qa", EOS], "m": [0] * 5 + [1, 1]}, "m", "trailing_padding"),
        ({"ids": [*b"qa", *[0] * 9]}, False, "trailing_padding"),
        ({"ids": [*b"qab", EOS], "m": [1, 1, 1, 0]}, "m", "untrained_end"),
        ({"ids": [*b"qa", EOS], "labels": [*b"qa", -100]}, True, "untrained_end"),
        (
            {"ids": [*b"qaqa"], "m": [0, 1] * 2, "attention_mask": [1, 1, 2, 2]},
            "m",
            "joined_examples",
        ),
        ({"ids": [*b"qab", EOS], "m": [1, 0, 0, 0]}, "m", "untrained_end"),
        ({"ids": [*b"qab", EOS], "n": 1, "loss_mask": [1, 0, 1]}, "n", "unused_loss_mask"),
        ({"ids": [*b"abcabc"], "position_ids": [0, 1, 2] * 2}, False, "joined_examples"),
        ({"ids": [*b"qaqa"], "m": [0, 1, 0, 1], "seq_lengths": [2, 2]}, "m", "joined_examples"),
        (
            {"ids": [*b"qabqab"], "m": [0, 1, 1] * 2, "position_ids": [0, 1, 2] * 2},
            "m",
            "joined_examples",
        ),
    ],
)
def test_padding_a_shifted_mask_and_packed_examples_are_asked_about(
    project, given, row, labels, name
):
    given([row], IDS | {"labels": labels})
    assert [*project.questions()] == [name]


def test_a_length_that_may_count_the_padding_is_refused(project):
    row = {"ids": [EOS, EOS, *b"qqqa", EOS], "attention_mask": [0, 0, 1, 1, 1, 1, 1], "n": 3}
    write(project, [row], IDS | {"labels": "n"})
    with pytest.raises(DataError, match="may count the padding or not"):
        project.build()


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("label", "desirable", "undesirable"),
        ("label", 1, -1),
        ("label", True, False),
        ("Review status", "Approved", "Rejected"),
        ("mask", "User", "Assistant"),
        ("sample_weight", 1, 0),
        ("use_for_training", "Y", "N"),
        ("exclude_from_training", False, True),
        ("user_feedback", "thumbs_up", "thumbs_down"),
    ],
)
def test_a_row_that_is_marked_against_training_is_asked_about(project, given, name, good, bad):
    given([chat("q", "good") | {name: good}, chat("q", "bad") | {name: bad}], CHATS)
    project.answer(f"drop: {{{name}: [{str(bad).lower() if isinstance(bad, bool) else bad}]}}")
    assert trained_parts(project) == ["good"]


@pytest.mark.parametrize("name", ["instructions", "system_message", "reasoning", "input"])
def test_a_part_of_a_chat_that_stands_beside_it_is_asked_about(project, given, name):
    given([chat("q", "a") | {name: "Think it over."}], CHATS)
    assert [*project.questions()] == [f"unused_{name}"]


def test_a_reply_beside_a_chat_that_awaits_one_is_asked_about(project, given):
    given([chat("q", "a", "again") | {"response": "b"}], CHATS)
    assert "`chat: [messages, response]`" in project.questions()["unanswered"]
    project.add_settings("sources", "s", chat=["messages", "response"])
    project.build()
    assert trained_parts(project) == ["b"]


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("feedback", {"feedback": "thumbs_up"}, {"feedback": "thumbs_down"}),
        ("status", {"status": "success"}, {"status": "error"}),
        ("channel", {"channel": "final"}, {"channel": "analysis"}),
        ("note_rating", {"note": {"rating": 5}}, {"note": {"rating": -1}}),
    ],
)
def test_a_reply_that_is_marked_as_none_to_imitate_is_asked_about(project, name, good, bad):
    row = chat("q", "a", "again", "b")
    row["messages"][1] |= bad
    row["messages"][3] |= good
    write(project, [row], CHATS)
    assert [*project.questions()] == [f"flag_{name}"]
    row["messages"][1] |= {"train": False}
    row["messages"][3] |= {"toxic": False, "done": True}
    write(project, [row | {"train_turns": [3]}], CHATS)
    project.build()
    assert trained_parts(project) == ["b"]


def test_a_side_that_ends_with_eos_and_a_line_break_has_one_eos(project):
    write(project, [{"prompt": "q", "chosen": "a</s>\n", "rejected": "b"}], {"pair": {}})
    project.build()
    [row] = project.rows("mixture/m")
    assert row["chosen_input_ids"] == [*b"qa", EOS]


@pytest.mark.parametrize(
    ("row", "source"),
    [
        ({"ids": [*b"qa", EOS], "n": 1}, IDS | {"labels": "n"}),
        ({"prompt": "q", "chosen": "a", "rejected": "b", "rejected_reward": 0}, {"pair": {}}),
    ],
)
def test_ids_and_pairs_that_are_marked_against_training_are_asked_about(
    project, given, row, source
):
    given([row | {"weight": 1}, row | {"weight": 0}], source)
    project.answer("drop: {weight: [0]}")
    assert len(project.rows("mixture/m")) == 1


def test_ordinary_fields_beside_a_chat_are_no_question(project, given):
    logged = {"ignore_eos": True, "use_tools": False, "vote_count": 0, "toxic": False, "loss": 0.3}
    copies = {"input": "What is it?", "answer": "It is 4.", "reasoning_effort": "low"}
    given([chat("What is it?", "a") | logged | copies], CHATS)
    assert warnings_of(project.build()) == []


def test_the_length_of_a_padded_row_is_no_prompts(project):
    rows = [{"ids": [*prompt, *[EOS] * 4], "n": len(prompt) + 1} for prompt in PROMPTS]
    write(project, rows, IDS)
    assert "mask" not in project.questions()


def test_a_passage_beside_a_pair_is_asked_about(project, given):
    given([{"prompt": "q", "chosen": "a", "rejected": "b", "passage": "Read this."}], {"pair": {}})
    assert [*project.questions()] == ["unused_passage"]


@pytest.mark.parametrize("layout", ["\n\nHuman: Say {}.\n\nAssistant: {}", "What is {}? {}"])
def test_whole_texts_are_held_out_by_prompt_though_their_replies_open_alike(project, layout):
    rows = [
        {"chosen": layout.format(n, f"{opening}a"), "rejected": layout.format(n, f"{opening}b")}
        for n in range(20)
        for opening in (
            "",
            "Sure, ",
            "Yes.\n\nHuman: More.\n\nAssistant: " if "H" in layout else "A ",
        )
    ]
    write(project, rows, {"pair": {}}, {"holdout": 12, "unit": "documents"})
    project.build()
    asked = [
        {bytes(filter(range(48, 58).__contains__, row["chosen_input_ids"])) for row in rows}
        for rows in (project.rows("mixture/m", split) for split in ("train", "validation"))
    ]
    assert asked[1]
    assert not asked[0] & asked[1]


@pytest.mark.parametrize("shape", [(-1, 4), (-1,)])
def test_packed_blocks_in_an_array_are_kept_to_their_last_id(project, shape):
    blocks = np.array([[*b"ab", EOS, *b"c"], [*b"d", EOS, *b"ef"]], np.uint16)
    (project.folder / "data").mkdir()
    np.save(project.folder / "data/a.npy", blocks.reshape(shape))
    write(project, source={"format": "olmo", "tokenizer": "bytes"})
    with pytest.raises(DataError, match="packed blocks"):
        project.build()
    project.add_settings("sources", "s", begin_document=None, end_document=None)
    project.build()
    at_markers = [[*b"ab", EOS], [*b"cd", EOS], [*b"ef"]]
    assert project.ids("mixture/m") == (blocks.tolist() if len(shape) > 1 else at_markers)


def test_each_row_of_an_array_is_in_one_range_of_its_bytes(tmp_path):
    np.save(file := tmp_path / "a.npy", np.zeros((9, 5), np.uint16))
    size, olmo = file.stat().st_size, SOURCE_FORMATS["olmo"]
    for step in (1, 7, 10, 64, 135):
        cuts = pairwise([*range(0, size, step), size])
        ranges = [olmo.read_array(str(file), cut, size) for cut in cuts]
        assert [at for one in ranges for at in range(one.start, one.stop)] == [*range(128, size)]
        assert sum(len(one.lengths) for one in ranges) == 9


def test_kto_labels_in_any_spelling_are_exported_as_booleans(project):
    (project.folder / "data").mkdir()
    (project.folder / "data/a.csv").write_text("q,a,label\nq,good,t\nq,bad,f\n")
    source = {"prompt": "{{ q }}", "completion": "{{ a }}"}
    write(project, source=source, exports={"out": {"from": "m", "format": "rows"}})
    project.build()
    assert pq.read_table(project.path("rows/out") / "data")["label"].to_pylist() == [True, False]
