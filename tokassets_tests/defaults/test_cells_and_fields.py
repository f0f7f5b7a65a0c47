"""Values as databases and tables spell them, and rows or files of another split."""

import csv

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tokassets.base.errors import DataError, RecipeError
from tokassets_tests.defaults.small import texts_in, trained, write
from tokassets_tests.kit import EOS

pytestmark = pytest.mark.slow


def write_table(project, rows, name="a.csv", **options):
    (project.folder / "data").mkdir(exist_ok=True)
    with (project.folder / "data" / name).open("w", newline="") as file:
        writer = csv.DictWriter(file, [*rows[0]], **options)
        writer.writeheader()
        writer.writerows(rows)


def write_parquet(project, rows):
    (project.folder / "data").mkdir(exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), project.folder / "data/a.parquet")


def rows_of(field, values):
    return [{"text": f"n{n}", field: value} for n, value in enumerate(values)]


def write_condition(project, rows, place, **condition):
    write(project, rows, **{place: condition})


on_either = pytest.mark.parametrize("place", ["source", "mixture"])


@on_either
def test_a_flag_matches_in_any_spelling(project, place):
    values = ["t", 1, "1.0", "Y", "yes", True, "f", 0, "N", None]
    write_condition(project, rows_of("nsfw", values), place, drop={"nsfw": True})
    assert trained(project) == ["n6", "n7", "n8", "n9"]


@on_either
@pytest.mark.parametrize(
    ("listed", "values", "cause"),
    [
        (True, ["WAHR", "FALSCH"], "neither true nor false"),
        ("spam", [0, 1], "ClassLabel"),
        (1, [True, False], "nearly match"),
        ("en", ["en", "en-US"], "en-US"),
        ("@me", ["me"], "nearly match"),
        ("me/repo.git", ["me/repo"], "nearly match"),
        ({"below": 2020}, ["20100115"], "a finer unit"),
        ({"max": 1672531200}, [1609459200000], "a finer unit"),
    ],
)
def test_values_that_a_condition_could_never_meet_are_asked_about(
    project, place, listed, values, cause
):
    write_condition(project, rows_of("x", values), place, drop={"x": [listed]})
    assert cause in project.questions()["near_misses"]


def test_a_word_that_no_row_has_among_words_and_numbers_is_no_question(project):
    values = ["ham", "3", "english", "mit-0", "sci-fi spam"]
    write(project, rows_of("x", values), mixture={"drop": {"x": ["spam", "en", "mit"]}})
    assert len(trained(project)) == len(values)


@on_either
def test_a_list_in_brackets_matches_by_its_items(project, place):
    values = ["{a,nsfw}", '{"a b",nsfw}', "[a, nsfw]", '{"a,nsfw"}', "{}"]
    write_condition(project, rows_of("tags", values), place, drop={"tags": ["nsfw"]})
    assert trained(project) == ["n3", "n4"]


@on_either
@pytest.mark.parametrize("cell", ["a, nsfw", "a|nsfw", "<a><nsfw>", 'c("a", "nsfw")', "cs.LG nsfw"])
def test_a_text_with_separators_is_asked_about_and_then_parted(project, place, cell):
    write_table(project, rows_of("tags", ["nsfw", cell, "a", "not nsfw"]))
    write_condition(project, None, place, drop={"tags": ["nsfw"]})
    assert "drop.tags.*`" in project.questions()["near_misses"]
    write_condition(project, None, place, drop={"tags.*": ["nsfw"]})
    assert trained(project) == ["n2", "n3"]


@on_either
def test_a_file_that_lacks_a_field_which_another_always_has_is_asked_about(project, place):
    project.write_rows("data/b.jsonl", [{"text": "b", "toxicity": 0.9}])
    write_condition(project, rows_of("tox", [0.1] * 10), place, drop={"tox": {"above": 0.5}})
    assert "b.jsonl" in project.questions()["s_lacks_tox"]


def test_a_listed_page_goes_whatever_its_link_has_gained(project):
    urls = ["s.com/c", "s.com/d?id=1&p=2", "s.com/e?gclid=1&id=3&utm_id=4", "s.com/d?id=2"]
    urls.append("s.com/d?p=2&id=1")
    lines = ["s.com/c?utm_source=x&fbclid=y", "s.com/d?id=1&amp;p=2", "s.com/e?id=3"]
    (project.folder / "list.txt").write_text("".join(f"https://{line}\n" for line in lines))
    rows = rows_of("url", [f"https://{url}" for url in urls])
    write(project, rows, mixture={"drop": {"url": {"file": "list.txt"}}})
    assert trained(project) == ["n3"]


def test_pages_below_a_listed_one_may_stay_while_its_spellings_go(project):
    (project.folder / "list.txt").write_text("https://s.com/a\n")
    rows = rows_of("url", ["http://www.s.com/a/", "https://s.com/a/b"])
    write(project, rows, mixture={"drop": {"url": {"file": "list.txt"}}})
    project.answer("accept: [pages_below]")
    assert texts_in(project) == ["n1"]


def test_a_listed_page_with_a_space_is_refused(project):
    (project.folder / "list.txt").write_text("https://s.com/my book.pdf\n")
    rows = rows_of("url", ["https://s.com/my"])
    write(project, rows, mixture={"drop": {"url": {"file": "list.txt"}}})
    with pytest.raises(DataError, match=r"line 1: .* %20 for a space"):
        project.build()


@pytest.mark.parametrize(
    ("jinja", "texts"),
    [
        ("{% if asks %}Q{% else %}S{% endif %}", ["Q", "S"]),
        ("{{ 'no' if not asks and n else 'yes' }}", ["yes", "no"]),
        ("{{ 'one' if n == 1 else n }}", ["one", "2"]),
        ("{% if asks %}A: {{ asks }}{% endif %}", ["A: True", "A: False"]),
        ("{{ 'ABC'[n] }}{{ {1: 'x', 2: 'y'}[n] }}{{ {'1': 'p', '2': 'q'}[n] }}", ["Bxp", "Cyq"]),
        ("{{ tags | join('+') }}", ["red+blue", "x+y"]),
        ("{% for tag in tags %}<{{ tag }}>{% endfor %}", ["<red><blue>", "<x><y>"]),
        ("{{ meta.title }}{{ tags[0] if n < 2 else '' }}", ["Tred", "U"]),
    ],
)
def test_a_template_takes_a_cell_as_it_uses_it(project, jinja, texts):
    first = {"asks": True, "n": 1, "tags": ["red", "blue"], "meta": '{"title": "T"}'}
    write_table(project, [first, {"asks": False, "n": 2, "tags": "{x,y}", "meta": {"title": "U"}}])
    write(project, source={"template": jinja})
    assert trained(project) == texts


def test_a_template_that_joins_a_plain_text_is_refused_with_both_readings(project):
    write(project, [{"tags": "a,b"}], {"template": "{{ tags | join(' ') }}"})
    with pytest.raises(DataError, match=r"split\(','\)` for its items"):
        project.build()
    project.add_settings("sources", "s", template="{{ tags.split(',') | join(' ') }}")
    assert trained(project) == ["a b"]
    project.add_settings("sources", "s", template="{{ tags | list | join(' ') }}")
    assert trained(project) == ["a , b"]


def test_a_line_break_that_yaml_left_as_typed_is_refused(project):
    write(project, [{"q": "a"}], {"template": r"{{ q }}\nanswer"})
    with pytest.raises(RecipeError, match=r"double quotes.*`\{\{ '\\\\n' \}\}`"):
        project.build()
    project.add_settings("sources", "s", template=r"{{ q }}{{ '\\n' }}answer")
    assert trained(project) == [r"a\nanswer"]


@pytest.mark.parametrize("cell", ["NULL", "NA", "b'a'", r"\N", r"one\n\ntwo"])
def test_the_escapes_of_a_dump_are_asked_about(project, cell):
    write_table(project, [{"id": 1, "text": cell}], "a.tsv", delimiter="\t")
    write(project)
    assert "a.tsv, line 2" in project.questions()["dumped_cells"]


def test_the_backslashes_of_latex_are_no_escapes(project):
    write_table(project, [{"id": 1, "text": r"\frac{\nu}{2}"}], "a.tsv", delimiter="\t")
    write(project)
    assert trained(project) == [r"\frac{\nu}{2}"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", 'id,text\n1,"a \\"b\\" c"\n', "a backslash before them"),
        ("a.json", '{"text":{"0":"a","1":"b"}}', 'orient="records"'),
    ],
)
def test_a_file_in_a_tools_own_layout_is_refused_with_the_way_to_save_it(
    project, name, content, cause
):
    (project.folder / "data").mkdir()
    (project.folder / "data" / name).write_text(content)
    write(project)
    with pytest.raises(DataError, match=cause):
        project.build()


@pytest.mark.parametrize("writer", [write_table, write_parquet, None])
def test_rows_that_a_field_names_as_test_data_are_asked_about(project, writer):
    rows = rows_of("subset", ["train", "test", "dev", "train"])
    writer(project, rows) if writer else project.write_rows("data/a.jsonl", rows)
    write(project)
    assert "`drop: {subset: [dev, test]}`" in project.questions()["test_rows"]
    write(project, mixture={"drop": {"subset": ["dev", "test"]}})
    assert trained(project) == ["n0", "n3"]


@pytest.mark.parametrize("name", ["all.jsonl", "corpus.jsonl"])
def test_the_file_that_splits_were_cut_from_is_asked_about(project, name):
    rows = [{"text": "a"}, {"text": "b"}]
    for file, own in ((name, rows), ("train.jsonl", rows[:1]), ("test.jsonl", rows[1:])):
        project.write_rows(f"data/{file}", own)
    write(project)
    assert name in project.questions()["test_files"]
    write(project, source={"split": "train", "accept": ["unread_files"]})
    assert trained(project) == ["a"]


def test_a_part_of_which_only_the_checksum_is_left_is_asked_about(project):
    project.write_rows("data/part-00000.jsonl", [{"text": "a"}])
    for part in (0, 1):
        (project.folder / f"data/.part-0000{part}.jsonl.crc").write_text("crc")
    write(project)
    assert "part-00001.jsonl" in project.questions()["missing_files"]


def test_names_in_a_list_of_urls_match_and_their_pages_are_asked_about(project):
    listed = ["me/one", "plain", *(f"https://code.org/other/r{n}" for n in range(4)), "me/two"]
    (project.folder / "list.txt").write_text("\n".join(listed))
    rows = rows_of("repo", ["me/one", "plain", "me/two", "other/r1", "you/three"])
    write(project, rows, mixture={"drop": {"repo": {"file": "list.txt"}}})
    assert "row 3" in project.questions()["near_misses"]
    project.answer("accept: [near_misses]")
    assert texts_in(project) == ["n3", "n4"]


def test_a_label_of_minus_one_chooses_no_item(project):
    write(project, [{"label": -1}], {"template": "{{ ['no', 'yes'][label] }}"})
    with pytest.raises(DataError, match="counts from the end"):
        project.build()


@pytest.mark.parametrize(
    "sizes",
    [
        {"a-0-of-1.jsonl": 2, "a-0-of-2.jsonl": 1, "a-1-of-2.jsonl": 1},
        {"a.jsonl": 2, "a_sample100.jsonl": 1},
        {"merged.jsonl": 2, "a.jsonl": 1, "b.jsonl": 1},
    ],
)
def test_rows_that_were_written_twice_are_asked_about(project, sizes):
    for name, count in sizes.items():
        project.write_rows(f"data/{name}", ["a"] * count)
    write(project)
    assert [*project.questions()] == ["copied_files"]


def test_a_split_is_known_with_set_after_its_name(project):
    for name in ("trainset", "devset", "TestData"):
        project.write_rows(f"data/{name}.jsonl", [name])
    write(project)
    assert trained(project) == ["trainset"]


def test_init_leaves_stories_that_a_marker_parts_whole(project):
    (project.folder / "a.txt").write_text("One.\nTwo.\n</s>\nThree.\n</s>\n")
    project.recipe.unlink()
    tokenizer = project.folder / "bytes/tokenizer.json"
    project.command("init", project.folder / "a.txt", "--tokenizer", tokenizer)
    assert "format: files" in project.recipe.read_text()


def test_rows_follow_a_header_that_comes_again_in_another_order(project):
    (project.folder / "data").mkdir()
    (project.folder / "data/a.csv").write_text("id,title,text\n1,T,a\nid,text,title\n2,b,U\n")
    write(project)
    assert trained(project) == ["a", "b"]


def test_the_rules_of_other_blockers_name_their_domains(project):
    (project.folder / "list.txt").write_text("*://*.a.org/*\naddress=/b.org/0.0.0.0\n")
    rows = rows_of("url", [f"https://www.{host}.org/x" for host in "abc"])
    write(project, rows, mixture={"drop": {"url": {"file": "list.txt"}}})
    assert trained(project) == ["n2"]


def test_texts_that_end_with_another_tokenizers_marker_are_asked_about(project):
    write(project, ["a<|eot_id|>\n", "b<|eot_id|>"])
    line = "{{ text | replace('<|eot_id|>', '') }}"
    assert line in project.questions()["foreign_markers"]
    project.add_settings("sources", "s", template=line)
    assert trained(project) == ["a\n", "b"]


def test_a_file_with_the_content_of_another_is_asked_about_unless_copies_go(project):
    rows = [f"text {n}" for n in range(100)]
    for name in ("news", "backup/of_news"):
        project.write_rows(f"data/{name}.jsonl", rows)
    write(project)
    assert "backup/of_news.jsonl = news.jsonl" in project.questions()["copied_files"]
    write(project, mixture={"dedup": True})
    assert sorted(trained(project)) == sorted(rows)


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("a.org/Caf%c3%a9/", "https://a.org/Caf%C3%A9"),
        ("https://a.org/Café", "https://a.org/Caf%c3%a9"),
        ("https://b.org/url?q=https%3A%2F%2Fa.org%2Fx&sa=D", "https://a.org/x"),
        ("https://b.org/web/2023/https://a.org/x", "https://a.org/x"),
        ("hxxps://a[.]org/x", "https://a.org/x"),
        ("- https://a.org/x", "https://a.org/x"),
        ("me/*", "me/repo"),
    ],
)
def test_a_line_drops_what_it_leads_to(project, line, value):
    (project.folder / "list.txt").write_text(line)
    rows = rows_of("x", [value, "https://a.org/other", "meat/repo"])
    write(project, rows, mixture={"drop": {"x": {"file": "list.txt"}}})
    assert trained(project) == ["n1", "n2"]


@pytest.mark.parametrize(
    "spellings", [("7a-1", "<urn:uuid:7a-1>"), ("doi:7a-1", "7a-1"), ("41,012", 41012)]
)
def test_an_id_that_is_listed_in_another_dress_is_asked_about(project, spellings):
    (project.folder / "list.txt").write_text(spellings[0])
    write(project, rows_of("x", spellings[1:]), mixture={"drop": {"x": {"file": "list.txt"}}})
    assert [*project.questions()] == ["near_misses"]


def test_parts_that_databricks_has_replaced_are_not_read(project):
    for name in ("old", "new"):
        project.write_rows(f"data/part-0-{name}.json", [name])
    record = '{"added": ["part-0-new.json"], "removed": ["part-0-old.json"]}'
    (project.folder / "data/_committed_1").write_text(record)
    (project.folder / "data/_SUCCESS").touch()
    write(project)
    assert trained(project) == ["new"]


def test_rendered_chats_are_asked_about_and_other_text_keeps_its_own_eos(project):
    write(project, ["q</s>\na</s>\n"])
    project.answer("end_document: null")
    assert project.ids("mixture/m") == [[*b"q", EOS, *b"\na", EOS, *b"\n"]]
    write(project, ["a</s>"])
    project.build()
    assert project.ids("mixture/m") == [[*b"a", EOS, EOS]]


@on_either
def test_a_name_leads_into_a_repr_with_more_than_literals(project, place):
    cells = ["{'a': nan, 'pii': True}", "{'a': array([1, 2], dtype=int8), 'pii': np.int64(0)}"]
    write_condition(project, rows_of("info", cells), place, drop={"info.pii": True})
    assert trained(project) == ["n1"]
    write_condition(project, rows_of("info", ["{'pii': Tr"]), place, drop={"info.pii": True})
    with pytest.raises(DataError, match="`info` is neither JSON nor plain Python"):
        project.build()


@pytest.mark.parametrize(
    ("names", "question"),
    [(["a.1of3", "a.3of3"], "missing_files"), (["newsTrain", "newsDev2019"], "test_files")],
)
def test_a_gap_or_a_split_is_seen_in_a_name_with_no_separators(project, names, question):
    for name in names:
        project.write_rows(f"data/{name}.jsonl", [name])
    write(project, source={"path": "data/*.jsonl"})
    assert [*project.questions()] == [question]


def test_init_gives_a_folder_of_books_a_source_beside_those_of_rows(project):
    for name in ("law", "forum"):
        project.write_rows(f"corpus/{name}/a.jsonl", [name])
    (project.folder / "corpus/novels").mkdir()
    for name in "ab":
        (project.folder / f"corpus/novels/{name}.txt").write_text("Once.")
    project.recipe.unlink()
    tokenizer = project.folder / "bytes/tokenizer.json"
    project.command("init", project.folder / "corpus", "--tokenizer", tokenizer)
    assert "sources: [forum, law, novels]" in project.recipe.read_text()


def test_a_date_bounds_a_count_from_1970_in_any_unit(project):
    counts = [seconds * 1000**power for power in range(4) for seconds in (1672531199, 1672531200)]
    write(project, rows_of("t", counts), mixture={"keep": {"t": {"min": "2023-01-01"}}})
    assert trained(project) == ["n1", "n3", "n5", "n7"]


def test_text_in_a_nested_field_of_empty_rows_is_asked_about(project):
    write(project, [{"text": "a"}] * 3 + [{"text": "", "page": {"body": "It is here."}}])
    assert "`page.body`" in project.questions()["null_field"]
