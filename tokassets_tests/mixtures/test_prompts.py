"""`match: prompt`, across sources and kinds of document."""

import random

import pytest

from tokassets.commands.trace import stream_of
from tokassets.reading.stream import trace_spans
from tokassets_tests.kit import chat, pieces_tokenized

SOURCES = {
    "chats": {"path": "chats.jsonl", "chat": "messages"},
    "qa": {"path": "qa.jsonl", "prompt": "{{ q }}", "completion": "{{ a }}"},
    "texts": {"path": "texts.jsonl"},
    "rl": {"path": "rl.jsonl", "chat": "messages", "train_on": "none"},
    "prefs": {"path": "prefs.jsonl", "pair": {"prompt": "prompt"}},
}
SYSTEM = [{"role": "system", "content": "Be brief."}]
ROWS = {
    "chats": lambda q, n: {
        "messages": SYSTEM * (n % 2) + chat(q, f"a{n}", "more", "b")["messages"]
    },
    "qa": lambda q, n: {"q": f"{q} ", "a": f"a{n}"},
    "texts": lambda q, n: q,
    "rl": lambda q, n: chat(q),
    "prefs": lambda q, n: {"prompt": chat(q)["messages"], "chosen": f"y{n}", "rejected": "no"},
}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_no_prompt_is_on_both_sides(project, seed):
    rng = random.Random(seed)
    asked = {name: [f"question {rng.randrange(60)}" for _ in range(40)] for name in SOURCES}
    for name, prompts in asked.items():
        project.write_rows(f"{name}.jsonl", [ROWS[name](q, n) for n, q in enumerate(prompts)])

    def prompts_in(name, split="train"):
        stream = stream_of(graph, f"mixture/{name}", split, 0)
        spans = trace_spans(stream.table, stream.rows(0, len(stream)).spans)
        documents = stream.documents(0, len(stream))
        assert [f"{n:016x}" for n in documents["hash_high"].tolist()] == [
            s.hash[:16] for s in spans
        ]
        return [asked[span.source][span.row] for span in spans]

    def write(match):
        base = {"unit": "documents", "match": match}
        mixtures = {
            "sft": base | {"sources": ["chats", "qa", "texts"], "holdout": 12},
            "distinct": base | {"sources": ["qa", "chats"], "dedup": True, "exclude": "prefs"},
            "shared": base | {"sources": ["rl"], "holdout": "sft"},
            "dpo": base | {"sources": ["prefs"], "exclude": ["sft/validation"], "holdout": 3},
        }
        project.write_recipe(sources=SOURCES, mixtures=mixtures)
        return project.build(), project.graph()

    _, graph = write("text")
    assert set(prompts_in("sft")) & set(prompts_in("sft", "validation"))
    outcomes, graph = write("prompt")
    assert pieces_tokenized(outcomes) == 0
    held = set(prompts_in("sft", "validation"))
    assert len(held) == 12

    def pooled(*names, without):
        return sorted(q for name in names for q in asked[name] if q not in without)

    assert sorted(prompts_in("sft")) == pooled("chats", "qa", "texts", without=held)
    assert sorted(prompts_in("shared")) == pooled("rl", without=held)
    assert sorted(prompts_in("distinct")) == sorted(
        {*pooled("qa", "chats", without=asked["prefs"])}
    )
    own = set(prompts_in("dpo", "validation"))
    assert not own & held
    assert sorted(prompts_in("dpo")) == pooled("prefs", without=held | own)
