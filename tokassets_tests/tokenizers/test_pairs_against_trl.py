"""Random pairs, against the preparation in TRL's own DPO and reward trainers."""

import json
import random
from collections import Counter
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import processors

from tokassets.base.arrays import starts_of
from tokassets.documents.kinds import kind_of
from tokassets.reading.pairs import laid_out
from tokassets.sources.settings import Source
from tokassets.tokenizers.chat.templates import TODAY
from tokassets_tests.tokenizers.test_stock_templates import (
    FILES,
    NEED_PARTS,
    joined,
    random_rows,
    tokenizer,  # noqa: F401
    with_text_arguments,
)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


class Listed(list):
    """What the trainers ask of a data set. Arrow would give every turn the keys of all."""

    column_names = property(lambda self: [*self[0]])

    def map(self, function, fn_kwargs=None):
        return Listed(row | function(dict(row), **fn_kwargs or {}) for row in self)


def theirs(auto, row):
    from trl import DPOTrainer, RewardTrainer

    args, trainer = SimpleNamespace(max_length=None), SimpleNamespace(_tokenizer=auto)
    prepared = {}
    for layout, kind in {"dpo": DPOTrainer, "reward": RewardTrainer}.items():
        [ids] = kind._prepare_dataset(trainer, Listed([row]), auto, args, "train")
        prepared[layout] = {name: ids[name] for name in ids if name.endswith("_ids")}
    return prepared


def ours(frozen, row, engine="reference"):
    """Each layout, or why the pair was refused."""
    source = Source(path="a", pair={"prompt": "prompt"} if "prompt" in row else {})
    kind = kind_of("pairs", source)
    others = {name: row[name] for name in kind.other_fields if row.get(name)}
    pair = kind.document({name: row[name] for name in kind.fields}, others, Counter(), False)
    encoded = kind.encoder(frozen, engine).encode([pair])
    if encoded.refused:
        return encoded.refused[0]
    body = encoded.ids, starts_of(encoded.lengths)
    columns = {layout: laid_out(layout, body, encoded.mask, -100) for layout in ("dpo", "reward")}
    return {k: {name: ids.tolist() for name, (ids, _) in own.items()} for k, own in columns.items()}


def random_pairs(seed, count):
    rng = random.Random(seed)
    for messages, tools in random_rows(seed, count):
        messages = joined(messages)
        asked = max(n for n, message in enumerate(messages) if message["role"] == "user") + 1
        prompt, sides = messages[:asked], [messages[asked:]]
        sides.insert(
            rng.randrange(2), [{"role": "assistant", "content": rng.choice(["No", " é\n"])}]
        )
        row = {"prompt": prompt, "chosen": sides[0], "rejected": sides[1]}
        if rng.random() < 0.5:
            row = {"chosen": prompt + sides[0], "rejected": prompt + sides[1]}
        variables = rng.choice([{}, {"enable_thinking": True}, {"enable_thinking": False}])
        tools = json.dumps(tools) if tools and rng.random() < 0.5 else tools
        yield row | {"tools": tools, "chat_template_kwargs": variables}


def test_pairs_of_turns_under_every_template(tokenizer, frozen_of, monkeypatch):  # noqa: F811
    clock = SimpleNamespace(now=lambda: TODAY)
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", clock)
    file, auto = tokenizer
    outcomes, equal = Counter(), set()
    # The `_training` ones are TRL's variants of the others, for SFT.
    templates = [file for file in FILES if not file.stem.endswith("_training")]
    for template in templates:
        frozen = frozen_of(file, chat_template=str(template))
        monkeypatch.setattr(auto, "chat_template", template.read_text("utf-8"))
        for row in random_pairs(template.stem, 4):
            found, expected = ours(frozen, row), None
            for form in (row, with_text_arguments(row)):
                try:
                    expected = expected or theirs(auto, form)
                except Exception:  # the template rejects that form
                    continue
            if isinstance(found, str):
                is_emptied = "empty reply" in found and row["tools"]
                assert is_emptied or not expected or template.stem.startswith(NEED_PARTS), found
                outcomes["refused"] += 1
                continue
            assert found == expected, (template.stem, row)
            outcomes["equal"] += 1
            equal.add(template.stem)
    assert outcomes["equal"] > 4 * outcomes["refused"]
    assert len(equal) > 0.9 * len(templates)


@pytest.mark.parametrize("around", ["$A", "<s> $A", "<s> $A </s>"])
def test_pairs_of_plain_text(tiny_file, frozen_of, around):
    from transformers import AutoTokenizer

    backend = Backend.from_file(str(tiny_file))
    markers = [("<s>", 0), ("</s>", 1)]
    backend.post_processor = processors.TemplateProcessing(around, special_tokens=markers)
    backend.save(str(tiny_file))
    frozen, auto = frozen_of(tiny_file.parent), AutoTokenizer.from_pretrained(tiny_file.parent)
    rng = random.Random(around)
    words = ["the", " c", "at", " ", "\n", "aaa", "é", "🙂", "<|im_start|>", "<|im_end|>"]
    for _ in range(150):
        prompt, *sides = ("".join(rng.choices(words, k=rng.randint(1, 4))) for _ in range(3))
        ends = (f"{letter}{rng.choice(['', '</s>'])}" for letter in "xy")
        chosen, rejected = (side + end for side, end in zip(sides, ends, strict=True))
        explicit = {"prompt": prompt, "chosen": chosen, "rejected": rejected}
        for row in (explicit, {"chosen": prompt + chosen, "rejected": prompt + rejected}):
            assert ours(frozen, row, "fastokens") == theirs(auto, row), row
