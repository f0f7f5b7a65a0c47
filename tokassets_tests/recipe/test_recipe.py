"""Recipes as people type them, and the errors that they get."""

import pytest

from tokassets.base.errors import RecipeError
from tokassets.recipe.graph import Graph
from tokassets.recipe.recipe_file import find_recipe

BASE = """\
tokenizers: {gpt2: openai-community/gpt2}
sources: {web: {path: "data/*.jsonl"}}
mixtures: {all: {sources: [web]}}
exports: {train: {from: all, format: megatron}}
"""
HEAD = "tokenizers: {t: x}\nsources:\n  web: {path: a}\n  talk: {path: b, chat: messages}\n"


@pytest.fixture
def load(tmp_path):
    def load(text):
        file = tmp_path / "tokassets.yaml"
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        return Graph(file)

    return load


def test_the_shortest_recipe_has_the_documented_defaults(load, tmp_path):
    graph = load(BASE)
    mixture = graph.recipe.mixtures["all"]
    assert (graph.partitions, graph.store.url) == (1, str(tmp_path / "store"))
    assert (mixture.end_document, mixture.seed, mixture.shuffle) == ("eos", 0, True)
    assert graph.stages["mixture/all"].tokenizer.name == "gpt2"


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ("8192", 8192),
        ("8_192", 8192),
        ("1e9", 10**9),
        ("250M", 250_000_000),
        ("1.5B", 1_500_000_000),
        ("'4k'", 4000),
        ("1.1B", 1_100_000_000),
    ],
)
def test_counts(load, typed, value):
    assert (
        load(BASE.replace("[web]}", f"[web], size: {typed}}}")).recipe.mixtures["all"].size == value
    )


@pytest.mark.parametrize("typed", ["no", "0123456", "1e10", "2020-01-01", "true", "1.10"])
def test_a_string_setting_is_read_as_typed(load, typed):
    assert (
        load(f"tokenizers: {{t: {{path: x, revision: {typed}}}}}").recipe.tokenizers["t"].revision
        == typed
    )


def test_free_form_arguments_follow_yaml_1_2(load):
    graph = load(
        "tokenizers: {t: {path: x, chat_template_args: {a: false, b: no, c: 1e-4, d: '1', e: [2]}}}"
    )
    assert graph.recipe.tokenizers["t"].chat_template_args == {
        "a": False,
        "b": "no",
        "c": 1e-4,
        "d": "1",
        "e": [2],
    }


@pytest.mark.parametrize(
    ("typed", "marker"),
    [("5", 5), ("'5'", "5"), ("!!str 5", "5"), ("null", None), ("'</s>'", "</s>")],
)
def test_a_bare_number_is_a_markers_id_and_a_quoted_one_its_text(load, typed, marker):
    graph = load(BASE.replace("[web]}", f"[web], end_document: {typed}}}"))
    assert graph.recipe.mixtures["all"].end_document == marker


@pytest.mark.parametrize(
    "saved",
    [
        BASE.encode("utf-8-sig"),
        BASE.encode("utf-16"),
        BASE.encode("utf-32"),
        BASE.replace("\n", "\r\n").encode(),
        f"---\n{BASE}...\n".encode(),
        BASE.strip().encode(),
    ],
)
def test_however_it_is_saved(load, saved):
    assert load(saved).recipe.model_dump() == load(BASE).recipe.model_dump()


def test_anchors_and_merges(load):
    graph = load(HEAD + "mixtures:\n  a: &m {sources: [web], seed: 3}\n  b: {<<: *m, seed: 4}\n")
    assert (graph.recipe.mixtures["b"].sources, graph.recipe.mixtures["b"].seed) == (["web"], 4)


def test_the_environment_is_read_and_never_kept(load, monkeypatch):
    monkeypatch.setenv("DATA", "https://host/hunter22")
    graph = load('sources: {web: {path: "${DATA}/a.jsonl", template: "$${DATA}"}}')
    assert graph.recipe.sources["web"].path == ["https://host/hunter22/a.jsonl"]
    assert graph.recipe.sources["web"].template == "${DATA}"
    assert graph.stages["raw/web"].written["path"] == "${DATA}/a.jsonl"
    assert graph.redact("at https://host/hunter22/a") == "at ${DATA}/a"
    assert graph.redact.restore("at ${DATA}/a") == "at https://host/hunter22/a"
    assert graph.redact("at s3://id:key@bucket/a?sig=1 now") == "at s3://bucket/a now"


MIXED = HEAD + "mixtures:\n  m: {sources: [web]}\n  c: {sources: [talk]}\n"
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(30))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BASE + "partitons: 4\n", r"line 5: partitons: unknown key; the nearest is `partitions`"),
        (
            HEAD + "mixtures:\n  m:\n    buckets:\n      a: {wieght: 1, sources: [web]}\n",
            r"line 8: .*nearest is `weight`",
        ),
        (
            "sources:\n  s:\n    path: a\n    chat: {usr: a, assistant: b}\n",
            r"line 4: .*nearest is `user`",
        ),
        ("sources:\n  s:\n    path: a\n    keep: {n: {mn: 1}}\n", r"line 4: .*nearest is `min`"),
        ("tokenizers:\n  t: {path: x, loder: file}\n", r"line 2: .*nearest is `loader`"),
        (MIXED + "packings: {p: {form: m, seq_len: 8}}\n", r"line 8: .*nearest is `from`"),
        (MIXED + "packings: {p: {from: m}}\n", r"line 8: packings.p: `seq_len` is required"),
        (BASE.replace("[web]", "[wb]"), r"line 3: .*no source 'wb'; did you mean 'web'\?$"),
        (BASE.replace("megatron", "megatrn"), r"line 4: .*'megatron'.*not 'megatrn'"),
        (BASE.replace("{web:", "{Web:"), r"line 2: .*not a valid name"),
        (BASE.replace("[web]}", "[web], size: 1.5}"), r"line 3: .*not a whole number"),
        (BASE.replace("[web]}", "[web], size: 1 billion}"), r"line 3: .*is not a count"),
        (BASE.replace("[web]}", "[web], size: 0}"), r"line 3: .*greater than or equal to 1"),
        (BASE.replace("[web]}", "[web], end_document: [SEP]}"), r"line 3: .*in quotes"),
        (BASE.replace("[web]}", "[web, web]}"), r"line 3: .*listed twice"),
        (BASE.replace("[web]}", "[web], unit: documents, align: 8}"), r"`align` needs"),
        (BASE + "partitions: 65\n", r"line 5: .*at most 64"),
        (BASE + "sources: {}\n", r"line 5: `sources` is already set on line 2"),
        (BASE + "store: ${NOT_SET_ANYWHERE}\n", r"line 5: .*NOT_SET_ANYWHERE is not set"),
        (BASE + "schedule: {cron: '0 2 * * xyz'}\n", r"line 5: .*not a cron line"),
        (BASE + "schedule: {cron: '0 0 30 2 *'}\n", r"line 5: .*not a cron line"),
        (BASE + "---\nstore: a\n", r"line 6: a second YAML document"),
        ("a: &a [*a]\n", r"nested more than 32 deep"),
        (BASE + "schedule: {cron: '61 * * * *'}\n", r"line 5: .*not a cron line"),
        (BASE + "schedule: {cron: '0 2 * * *', select: [train]}\n", r"no asset 'train'"),
        ("sources:\n\tweb: {path: a}\n", r"line 2: .*indent with spaces"),
        ("sources:\n  web:\n    path: *.jsonl\n", r"line 3: .*quote"),
        ("sources:\n  web:\n    template: {{ text }}\n", r"line 3: .*quote a template"),
        ("sources: {web: {path: a, hub: b}}\n", r"either `path` or `hub`"),
        ("sources: {web: data.jsonl}\n", r"should be a group of settings"),
        (MIXED + "packings: {m: {from: m, seq_len: 8}}\n", r"a mixture has this name too"),
        (MIXED + "packings: {p: {from: m, seq_len: 8, separator: eos}}\n", r"`end_document: null`"),
        (MIXED + "packings: {p: {from: m, seq_len: 8, max_documents: 2}}\n", r"is for whole"),
        (MIXED + "packings: {p: {from: c, seq_len: 8, method: concat}}\n", r"would cut chats"),
        (MIXED + "exports: {e: {from: c, format: megatron}}\n", r"line 8: .*no loss mask"),
        (HEAD + "mixtures: {m: {sources: [web], exclude: [m/train]}}\n", r"needs itself"),
        ("store:\xa0a\npartitions: 2\n", r"line 2: .*no-break space"),
        (f"```yaml\n{BASE}```\n", r"line 1: .*Markdown fence"),
        ("", r"holds no settings"),
        (b"store: caf\xe9\n", r"line 1: not UTF-8"),
        ("a: " + "[" * 500 + "]" * 500, r"nested more than 32 deep"),
        (BOMB, r"over 200,000 values"),
        ("#" * 1_000_001, r"over 1,000,000 bytes"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_mistake_gets_one_message_with_its_line(load, text, message):
    with pytest.raises(RecipeError, match=message) as caught:
        load(text)
    assert "\n" not in str(caught.value)


def test_the_recipe_is_found_by_option_then_variable_then_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RecipeError, match="tokassets init"):
        find_recipe()
    for name in ("tokassets.yaml", "variable.yaml", "option.yaml"):
        (tmp_path / name).touch()
    assert find_recipe().name == "tokassets.yaml"
    monkeypatch.setenv("TOKASSETS_RECIPE", "variable.yaml")
    assert (find_recipe().name, find_recipe("option.yaml").name) == ("variable.yaml", "option.yaml")
