"""`find` agrees with a plain search of the text, wherever batches, blocks and files are cut."""

import random
import re
from functools import partial

import pytest

from tokassets.base.errors import RecipeError
from tokassets.commands.find import find
from tokassets.compute.pool import InlinePool
from tokassets.decontamination import search
from tokassets.sources.listing import inventory
from tokassets_tests.kit import SHORTEST, chat

# Each character, and its letters.
ALPHABET = {"a": "a", "A": "a", "b": "b", "É": "e", "ß": "ss", "s": "s", "你": "你", "Ж": "ж"}
ALPHABET |= dict.fromkeys([" ", "\n", "’", "，", "😀", "-" * 30], "")


def places(characters, wanted, exact):
    """The range of bytes, which are the tokens, of each place that has `wanted`."""
    units, done = [], 0
    for character in characters:
        size = len(character.encode())
        if exact:
            units += [(chr(byte), n, n + 1) for n, byte in enumerate(character.encode(), done)]
        else:
            units += [(letter, done, done + size) for letter in ALPHABET[character]]
        done += size
    text = (
        "".join(wanted).encode().decode("latin-1") if exact else "".join(map(ALPHABET.get, wanted))
    )
    starts = re.finditer(f"(?={re.escape(text)})", "".join(unit[0] for unit in units))
    return {(units[at.start()][1], units[at.start() + len(text) - 1][2]) for at in starts}


def hits_of(graph, text, exact, key, split="train", epoch=0):
    hits = find(graph, InlinePool(), key, text, exact=exact, split=split, epoch=epoch).found
    return [
        ((hit.row, hit.document_start, hit.document_start + hit.length), hit.rows) for hit in hits
    ]


@pytest.mark.slow
def test_every_place_and_its_rows_are_those_of_a_plain_search(project, monkeypatch):
    monkeypatch.setattr(inventory, "LEAST_PIECE_BYTES", 1024)
    rng = random.Random(0)
    documents = [rng.choices([*ALPHABET], k=rng.randint(1, 30)) for _ in range(30)]
    project.write_rows("data/a.jsonl", ["", *map("".join, documents)])
    mixture = {"weight": 1, "sources": "web", "max_passes": 2}
    project.write_recipe(
        sources=SHORTEST["sources"],
        mixtures={
            "m": {"buckets": {"b": mixture}, "size": 2500, "holdout": 300, "begin_document": "bos"}
        },
        packings={"p": {"from": "m", "seq_len": 16, "begin_block": "<pad>"}},
    )
    assert len(project.build()["tokens/bytes/web"].manifest.details.shards) > 1
    graph, holders = project.graph(), {}
    keys = [("mixture/m", "train", 1), ("packed/p", "train", 2), ("packed/p", "validation", 0)]
    for key, split, epoch in keys:  # by raw row and token, the rows that have it
        stream, own = graph.stage(key).built().stream(graph.store, split, epoch), {}
        for row in range(len(stream)):
            for span in stream.rows(row, row + 1).spans:
                for token in range(span["start"], span["start"] + span["length"]):
                    own.setdefault((int(span["row"]), token - 1), set()).add(row)
        holders[key, split, epoch] = own
    across = 0
    for number in range(36):
        monkeypatch.setattr(search, "BATCH_TOKENS", rng.choice([7, 31, 64, 1000]))
        exact, start = number % 2 == 1, rng.randrange(len(text := rng.choice(documents)))
        wanted = [*text[start : start + rng.randint(0, 6)], "a"][: max(2, len(text) - start)]
        wanted = wanted[:-1] if any(map(ALPHABET.get, wanted[:-1])) else wanted
        expected = sorted(
            (row, *place)
            for row, own in enumerate(documents, 1)
            for place in places(own, wanted, exact)
        )

        found = partial(hits_of, graph, "".join(wanted), exact)
        assert found("tokens/bytes/web") == [(place, [place[0] - 1]) for place in expected]
        key = keys[number % 3]
        rows = [
            ((row, a, b), sorted({n for t in range(a, b) for n in holders[key].get((row, t), ())}))
            for row, a, b in expected
        ]
        assert found(*key) == [(place, own) for place, own in rows if own]
        across += sum(len(own) > 2 for _, own in rows)
    assert across


def test_the_command_shows_each_hit_in_its_context(project, capsys):
    project.write_rows("data/a.jsonl", ["Say: HELLO,\x1b\nworld!", "hello", "world", "hello world"])
    project.write_rows("chats.jsonl", [chat("Hi", "Hello, World")])
    project.write_recipe(
        sources=SHORTEST["sources"] | {"chats": {"path": "chats.jsonl", "chat": "messages"}},
        mixtures={"all": {"sources": ["web", "chats"], "shuffle": False, "min_tokens": 13}},
        exports={"train": {"from": "all", "format": "jsonl"}},
    )
    project.build()
    assert project.command("find", "jsonl/train", "hello world").splitlines() == [
        "chats/chats.jsonl, row 0: row 1 of jsonl/train",
        "  r\\nHi</s><turn>assistant\\n⟦Hello, World⟧</s>",
        "web/a.jsonl, row 0: row 0 of jsonl/train",
        "  Say: ⟦HELLO,\\x1b\\nworld⟧!",
        "",
        "2 hits in 2 documents of jsonl/train.",
    ]
    [warning] = find(project.graph(), InlinePool(), "mixture/all", "hello world").warnings
    assert "at least 1 more places" in warning
    assert project.json("find", "tokens/bytes/web", "lo w", "--exact") == [
        {"source": "web", "file": "a.jsonl", "row": 3, "document_start": 3, "length": 4}
        | {"before": "hel", "text": "lo w", "after": "orld", "rows": [3]}
    ]
    assert project.command("find", "mixture/all", "absent") == "No hit in mixture/all.\n"


def test_what_cannot_be_searched_is_refused(project, monkeypatch):
    project.write_rows("data/a.jsonl", ["aaaa"])
    project.write_recipe(sources=SHORTEST["sources"], mixtures=SHORTEST["mixtures"])
    project.build()
    monkeypatch.setattr(search, "MAX_MATCHES", 3)
    for words, message in [
        (["mixture/all", "a"], "over 3 places"),
        (["mixture/all", " ?!"], "no letters.*--exact"),
        (["mixture/all", "<turn>"], "only control tokens"),
        (["mixture/all", ""], "1 to 100,000 characters"),
        (["mixture/all", "\udcff"], "in UTF-8"),
        (["raw/web", "aa"], "no rows to look at"),
        (["tokens/bytes/web", "aa", "--split", "validation"], "no splits"),
        (["mixture/all", "aa", "--cache", ".", "--global-batch", 2], "needs a megatron export"),
    ]:
        with pytest.raises(RecipeError, match=message):
            project.command("find", *words)
