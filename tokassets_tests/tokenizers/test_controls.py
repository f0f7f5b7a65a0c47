import json
from importlib.util import find_spec
from pathlib import Path

import pytest
from pydantic import ValidationError
from tokenizers import Tokenizer as Backend
from tokenizers import models, processors

from tokassets.base.errors import RecipeError
from tokassets.tokenizers import stage
from tokassets.tokenizers.controls import template_questions
from tokassets.tokenizers.frozen import Frozen, Tokenizer, vocabulary
from tokassets_tests.kit import chat, said

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TOOL = {"content": "<tool>", "special": True, "normalized": False}


def size_of(file):
    return Backend.from_file(str(file)).get_vocab_size()


def configure(file, **entries):
    config = file.with_name("tokenizer_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | entries))


def test_added_tokens_get_the_next_ids_in_order_and_known_ones_keep_theirs(tiny_file, frozen_of):
    size, cat = size_of(tiny_file), vocabulary(frozen_of(tiny_file)).token_to_id("at")
    settings = {"add_tokens": ["<z>", "</s>", "at", "<a>"], "eos": "<a>", "pad": "</s>"}
    frozen = frozen_of(tiny_file, **settings)
    assert vocabulary(frozen).encode("<z></s>at<a>").ids == [size, 1, cat, size + 1]
    assert (frozen.vocab_size, frozen.max_id) == (size + 2, size + 1)
    assert frozen.specials == {"bos": 0, "eos": size + 1, "sep": None, "pad": 1, "unk": None}
    assert json.loads(frozen.read_chat())["variables"]["eos_token"] == "<a>"
    as_text = frozen_of(tiny_file, special_tokens_in_text="text", **settings)
    assert size not in vocabulary(as_text).encode("<z>").ids


def test_naming_another_token_keeps_the_text_shards(tiny_file, frozen_of):
    plain, named = frozen_of(tiny_file), frozen_of(tiny_file, eos="<|im_end|>")
    assert (named.specials["eos"], named.text_key) == (3, plain.text_key)
    assert named.chat_key != plain.chat_key


def test_mistaken_settings_are_refused(tiny_file, frozen_of):
    for token in ("<end>", "at"):
        with pytest.raises(RecipeError, match=r"`eos` is .* list it in `add_tokens`"):
            frozen_of(tiny_file, eos=token)
    with pytest.raises(ValidationError, match="'<a>' is listed twice"):
        Tokenizer(path="x", add_tokens=["<a>", "<b>", "<a>"])
    with pytest.raises(RecipeError, match="Remove `fix_mistral_regex`"):
        frozen_of(tiny_file, fix_mistral_regex=True)
    tiny_file.with_name("tokenizer_config.json").unlink()
    Backend(models.WordLevel({"a": 0, "b": 2}, "a")).save(str(tiny_file))
    with pytest.raises(RecipeError, match="have gaps"):
        frozen_of(tiny_file, add_tokens=["<a>"])


@pytest.mark.slow
def test_the_pretrained_folder_has_the_added_and_named_tokens(tiny_file, frozen_of):
    from transformers import AutoTokenizer

    backend, size = Backend.from_file(str(tiny_file)), size_of(tiny_file)
    markers = [("<s>", 0), ("</s>", 1)]
    backend.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=markers)
    backend.save(str(tiny_file))
    added = ["<b:>", "<e>", "<p>"]
    frozen = frozen_of(tiny_file.parent, add_tokens=added, bos="<b:>", eos="<e>", pad="<p>")
    saved = AutoTokenizer.from_pretrained(frozen.store.location(f"{frozen.folder}/pretrained"))
    assert [saved.bos_token_id, saved.eos_token_id, saved.pad_token_id] == [*range(size, size + 3)]
    assert saved("<p>")["input_ids"] == [size, size + 2, size + 1]
    assert (frozen.adds_bos, len(saved)) == (True, size + 3)


@pytest.mark.slow
def test_the_question_of_a_templates_missing_tokens_has_a_remedy_that_works(project):
    (project.folder / "chatml.jinja").write_text(CHATML)
    project.write_rows("chats.jsonl", [chat("a", "b")])

    def write(**settings):
        tokenizer = {"path": "./bytes/tokenizer.json", "chat_template": "chatml.jinja", **settings}
        project.write_recipe(
            tokenizers={"base": tokenizer},
            sources={"chats": {"path": "chats.jsonl", "chat": "messages"}},
            mixtures={"all": {"sources": ["chats"]}},
        )

    write(eos="</s>")
    assert "`add_tokens: ['<|im_start|>', '<|im_end|>']`" in project.questions()["missing_tokens"]
    write(add_tokens=["<|im_start|>", "<|im_end|>"], eos="<|im_end|>")
    project.build()
    [row] = project.rows("mixture/all")
    assert row["input_ids"] == [260, *b"user\na", 261, 10, 260, *b"assistant\nb", 261, 10]
    assert [label for label in row["labels"] if label != -100] == [*b"b", 261]


@pytest.mark.parametrize(
    ("name", "is_own", "missing"),
    [
        ("smollm2", True, None),
        ("qwen2_5", True, None),
        ("qwen3", False, None),
        ("qwen3_coder", False, None),
        ("qwen2_5_vl", False, None),
        ("gemma3", True, "'<start_of_turn>', '<end_of_turn>'"),
        ("gemma4", False, "'<turn|>'"),
        ("phi3", True, "'<|system|>', '<|end|>', '<|user|>', '<|assistant|>'"),
        ("deepseekv3", True, "'<｜User｜>'"),
    ],
)
def test_shipped_templates_over_a_chatml_vocabulary(tiny_file, name, is_own, missing):
    file = Path(find_spec("trl").origin).with_name("chat_templates") / f"{name}.jinja"
    backend, templates = Backend.from_file(str(tiny_file)), [file.read_text("utf-8")]
    found = template_questions(backend, templates, Tokenizer(path="t"), is_own)
    assert [missing in question.remedy for question in found] == ([True] if missing else [])


def test_markup_that_is_trained_as_text_raises_no_question(tiny_file):
    backend = Backend.from_file(str(tiny_file))
    plain = ["<|user|>\n{{ a }}</s>", "<s>[INST] <<SYS>> [/INST]", "{# <|x|> #}{{ '<|'+a+'|>' }}"]
    assert template_questions(backend, plain, Tokenizer(path="t"), is_own=False) == []
    assert template_questions(backend, ["<｜tool▁sep｜>"], Tokenizer(path="t"), is_own=True) == []
    assert template_questions(backend, ["<｜tool▁sep｜>"], Tokenizer(path="t"), is_own=False) != []


@pytest.mark.parametrize("place", ["added_tokens_decoder", "added_tokens.json", "list", "name"])
def test_a_token_that_is_only_beside_the_file_is_added(tiny_file, freeze_here, place):
    (store, freeze), size = freeze_here, size_of(tiny_file)
    written = freeze(tiny_file)
    if place == "added_tokens.json":
        tiny_file.with_name(place).write_text(json.dumps({"<tool>": size}))
    elif place == "added_tokens_decoder":
        configure(tiny_file, added_tokens_decoder={size: TOOL})
    elif place == "list":
        configure(tiny_file, additional_special_tokens=["<tool>"])
    else:
        configure(tiny_file, pad_token="<tool>")
    added = freeze(tiny_file)
    assert vocabulary(Frozen.of(store, added)).encode("<tool></s>").ids == [size, 1]
    assert ["'<tool>'" in note for note in added.findings.notes] == [True]
    confirmed = freeze(tiny_file, loader="auto")
    assert (confirmed.folder, confirmed.findings.questions) == (added.folder, [])
    left_out = freeze(tiny_file, loader="file")
    assert Frozen.of(store, left_out).text_key == Frozen.of(store, written).text_key
    assert [question.name for question in left_out.findings.questions] == ["unlisted_tokens"]


def test_a_token_is_never_given_another_id_than_its_config_says(tiny_file, freeze_here):
    freeze, size = freeze_here[1], size_of(tiny_file)
    configure(tiny_file, added_tokens_decoder={size + 5: TOOL})
    manifest = freeze(tiny_file)
    assert manifest.details.vocab_size == size
    assert ["'<tool>'" in question.remedy for question in manifest.findings.questions] == [True]
    assert said(freeze(tiny_file, add_tokens=["<tool>"]).findings) == []


def test_what_the_first_release_froze_is_not_taken_from_the_cache(tiny_file, freeze_here):
    (store, freeze), size = freeze_here, size_of(tiny_file)
    wrong = freeze(tiny_file)
    configure(tiny_file, added_tokens_decoder={size: TOOL | {"content": "<stale>"}})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stage, "_FREEZING_VERSION", 1)
        name = stage._seen_name(stage.request_for(Tokenizer(path=str(tiny_file)), Path()))
    store.remember(name, stage._Seen(wrong.folder, []))
    assert freeze(tiny_file).details.vocab_size == size + 1


@pytest.mark.slow
def test_a_bare_file_and_its_folder_agree_on_the_configs_tokens(tmp_path, frozen_of):
    from transformers import AutoTokenizer

    AutoTokenizer.from_pretrained("openai-community/gpt2").save_pretrained(tmp_path)
    file = tmp_path / "tokenizer.json"
    configure(file, added_tokens_decoder={50257: TOOL}, extra_special_tokens=["<x>"])
    configure(file, pad_token="<p>", sep_token="<sep>")
    for path in (file, tmp_path):
        encode = vocabulary(frozen_of(path)).encode
        assert encode("x <tool> y<tool>z").ids == [87, 220, 50257, 331, 50257, 89]
        assert encode("<sep><p><x>").ids == [50258, 50259, 50260]


@pytest.mark.slow
def test_an_export_does_not_name_the_hubs_tokenizer_for_an_altered_one(project):
    project.write_rows("data/a.jsonl", ["a"])
    gpt2 = {"path": "openai-community/gpt2", "engine": "reference"}
    project.write_recipe(
        tokenizers={"plain": gpt2, "more": gpt2 | {"add_tokens": ["<a>"]}},
        sources={"web": {"path": "data/a.jsonl"}},
        mixtures={name: {"sources": ["web"], "tokenizer": name} for name in ("plain", "more")},
        exports={name: {"from": name, "format": "jsonl"} for name in ("plain", "more")},
    )
    outcomes = project.build()
    hubs = [outcomes[f"jsonl/{name}"].manifest.settings.tokenizer.hub for name in ("plain", "more")]
    assert hubs == ["openai-community/gpt2", None]
    assert project.graph().stage("jsonl/more").built()
