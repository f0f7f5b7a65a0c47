"""Imported ids are decoded only when a text is needed, and then do all that the raw text does."""

import json

import pytest

from tokassets.tokenizers.decoding import TextDecoder
from tokassets_tests.kit import EOS, texts

LONG = "Why do the leaves of a beech turn brown in autumn?"
WORDS = [*texts(1, 29, 5, 60), LONG, *texts(1, 3, 5, 60)]
PLAIN = {"sources": "web", "shuffle": False}
LATER = [
    PLAIN | {"dedup": True},
    PLAIN | {"holdout": 150},
    PLAIN | {"exclude": "other"},
    PLAIN | {"decontaminate": "other"},
    PLAIN | {"keep": {"score": {"top": 0.3}}},
    PLAIN | {"drop": {"documents": {"file": "bad.json"}}},
    {"sources": "other", "exclude": "first/train"},
    {"sources": ["other", "web"], "after": {"build": "first", "rows": 9}},
]


def write(project, is_imported, mixtures):
    project.write_rows(
        "web.jsonl", [{"text": w, "ids": [*w.encode(), EOS], "score": 1} for w in WORDS]
    )
    project.write_rows("other.jsonl", ["new", WORDS[4], LONG])
    web = {"path": "web.jsonl"} | ({"ids": "ids", "tokenizer": "bytes"} if is_imported else {})
    other = {"path": "other.jsonl", "accept": "short_items"}
    project.write_recipe(sources={"web": web, "other": other}, mixtures=mixtures)


@pytest.mark.parametrize("later", LATER, ids=lambda mixture: [*mixture][-1])
@pytest.mark.slow
def test_every_use_of_a_text_gives_what_the_raw_text_gives(project, monkeypatch, later):
    monkeypatch.setattr("tokassets.reading.text_hashes._BATCH_TOKENS", 100)
    found = []
    for is_imported in (False, True):
        write(project, is_imported, {"first": PLAIN})
        project.build()
        [span] = project.json("trace", "mixture/first", 2)
        (project.folder / "bad.json").write_text(json.dumps([span]))
        write(project, is_imported, {"first": PLAIN, "later": later | {"accept": ["replanning"]}})
        project.build()
        compared = project.json("diff", "mixture/first", "mixture/later")
        counts = {key: n for key, n in compared.items() if key.startswith("documents")}
        found.append((span, project.ids("mixture/later"), counts))
    assert found[0] == found[1] and 0 < len(found[0][1]) < len(WORDS)


def test_texts_are_decoded_once_and_a_damaged_cache_is_not_believed(project, monkeypatch):
    decode, documents = TextDecoder.decode, []

    def counting(self, ids, edges):
        documents.append(len(edges) - 1)
        return decode(self, ids, edges)

    def decoded_by(mixture):
        write(project, True, {"m": mixture})
        project.build("tokens/bytes/web")
        documents.clear()
        project.build()
        return sum(documents), len(project.ids("mixture/m"))

    monkeypatch.setattr(TextDecoder, "decode", counting)
    write(project, True, {"m": PLAIN})
    project.build()
    assert sum(documents) <= 10  # the sample that tells a wrong tokenizer
    assert [decoded_by(PLAIN | {"dedup": True, "seed": n}) for n in (1, 2)] == [(33, 30), (0, 30)]
    [cache] = project.folder.glob("store/annotations/*/*")
    cache.write_bytes(cache.read_bytes()[:-16] + bytes(16))
    assert decoded_by(PLAIN | {"dedup": True, "seed": 3}) == (33, 30)
