"""Fill-in-the-middle, read back by a parser that shares no code with the encoder."""

import random
from collections import Counter

import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, normalizers, pre_tokenizers

from tokassets.base.errors import RecipeError
from tokassets.documents.infilling import Fim, InfillEncoder, check_infilling
from tokassets.sources import reader
from tokassets.tokenizers.encoder import Audit, EngineMismatch, TextEncoder
from tokassets.tokenizers.engines.admission import REFERENCE
from tokassets_tests.kit import BOS, PAD, TURN, texts

MARKERS = ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"]
OWN = {"prefix": "<s>", "suffix": "<pad>", "middle": "<turn>"}  # of the tokenizer `./bytes`


def reassembled(ids, markers=(BOS, PAD, TURN)):
    """In either order, the prefix and the middle are what is not the suffix."""
    if ids[0] != markers[0]:
        return ids
    suffix, middle = ids.index(markers[1]), ids.index(markers[2])
    return ids[1:suffix] + ids[middle + 1 :] + ids[suffix + 1 : middle]


def random_texts(count):
    rng = random.Random(0)
    words = ["the", " cat", " ", "  ", "\n", "é", "你", "🙂", "at", "123"]
    return ["".join(rng.choices(words, k=rng.randint(1, 12))) for _ in range(count)]


def write(project, fim, **mixture):
    sources = {
        "code": {"path": "data/*.jsonl", "fim": OWN | fim},
        "plain": {"path": "data/0.jsonl"},
    }
    mixtures = {"all": {"sources": ["code"], "end_document": None} | mixture}
    project.write_recipe(sources=sources, mixtures=mixtures)


def test_every_document_reassembles_and_the_rates_hold(project):
    rows = [f"{n} {text}" for n, text in enumerate(random_texts(1000))]
    project.write_rows("data/0.jsonl", rows)
    write(project, {"rate": 0.6, "spm_rate": 0.25})
    notes = project.build("mixture/all")["tokens/bytes/code"].manifest.details.notes
    documents = project.ids("mixture/all")
    assert sorted(bytes(reassembled(ids)).decode() for ids in documents) == sorted(rows)
    assert sum(ids[0] == BOS for ids in documents) == notes["fim_psm"] + notes["fim_spm"]
    assert notes == {"fim_psm": pytest.approx(450, abs=50), "fim_spm": pytest.approx(150, abs=40)}


@pytest.mark.slow
def test_the_two_orders_and_uniform_cuts_with_ends_included(tiny_file, frozen_of):
    frozen = frozen_of(tiny_file, add_tokens=MARKERS)
    plain = TextEncoder(frozen, REFERENCE)

    def seen(spm_rate):
        fims = (Fim(rate=1, spm_rate=spm_rate, seed=seed) for seed in range(270))
        found = (frozen.decode(InfillEncoder(plain, fim).encode(["é你"]).ids) for fim in fims)
        return Counter(text.replace("fim_", "") for text in found)

    cuts = [("", "", "é你"), ("é", "", "你"), ("é你", "", ""), ("", "é", "你"), ("é", "你", "")]
    shares = dict(zip([*cuts, ("", "é你", "")], [30, 30, 30, 60, 60, 60], strict=True))
    psm = {f"<prefix>{p}<suffix>{s}<middle>{m}": n for (p, m, s), n in shares.items()}
    assert seen(0) == pytest.approx(psm, abs=20)
    assert set(seen(1)) == {f"<prefix><suffix>{s}<middle>{p}{m}" for p, m, s in shares}


@pytest.mark.slow
def test_the_bytes_do_not_depend_on_batches_or_files(project, monkeypatch):
    rows = texts(1, 60)
    project.write_rows("data/0.jsonl", rows)
    write(project, {})
    project.build("mixture/all")
    before = sorted(project.ids("mixture/all"))
    monkeypatch.setattr(reader, "BATCH_CHARACTERS", 200)
    monkeypatch.setattr("tokassets.sources.formats.json_rows._texts_of", lambda *_: None)
    project.write_rows("data/0.jsonl", rows[:30:-1])
    project.write_rows("data/1.jsonl", rows[:31])
    project.build("mixture/all")
    assert sorted(project.ids("mixture/all")) == before
    write(project, {"seed": 1})
    project.build("mixture/all")
    assert sorted(project.ids("mixture/all")) != before


@pytest.mark.slow
def test_the_bytes_do_not_depend_on_workers(project, template, tmp_path):
    def shards(project, workers):
        project.write_rows("data/0.jsonl", texts(0, 12_000))  # enough to be given threads
        project.write_rows("data/1.jsonl", texts(1, 50))
        write(project, {})
        project.build("tokens/bytes/code", workers=workers)
        return {file.name: file.read_bytes() for file in project.folder.glob("store/shards/*/*")}

    alone = shards(project, None)
    assert len(alone) == 2
    assert shards(project.from_template(template, tmp_path / "other"), 3) == alone


def test_a_rearranged_copy_is_a_duplicate_of_its_original(project):
    project.write_rows("data/0.jsonl", texts(0, 20))
    project.write_rows("data/1.jsonl", others := texts(1, 5))
    write(project, {"rate": 1}, sources=["code", "plain"], dedup=True)
    project.build("mixture/all")
    assert len(project.ids("mixture/all")) == 25
    write(project, {"rate": 1}, exclude=["plain"])
    project.build("mixture/all")
    left = [bytes(reassembled(ids)).decode() for ids in project.ids("mixture/all")]
    assert sorted(left) == sorted(others)


@pytest.mark.parametrize("mode", ["parse", "text"])
def test_markers_are_ids_and_a_text_that_spells_one_is_never_ambiguous(tiny_file, frozen_of, mode):
    frozen = frozen_of(tiny_file, add_tokens=MARKERS, special_tokens_in_text=mode)
    markers = [frozen.marker(marker, "") for marker in MARKERS]
    rows = [f"{text}<fim_middle>{text}" for text in random_texts(50)]
    encoded = InfillEncoder(TextEncoder(frozen, REFERENCE), Fim(rate=1)).encode(rows)
    documents = [row.tolist() for row in encoded.rows()]
    assert [frozen.decode(reassembled(ids, markers)) for ids in documents] == rows
    counts = Counter(sum(id_ in markers for id_ in ids) for ids in documents)
    assert counts == +Counter({3: 50 - (whole := encoded.notes["fim_left_whole"]), 1: whole})
    assert (whole > 0) == (mode == "parse")


@pytest.mark.parametrize("style", ["metaspace", "prepend", "bytes"])
def test_a_tokenizer_that_begins_with_a_space_puts_none_at_a_cut(tiny_file, frozen_of, style):
    backend = Backend.from_file(str(tiny_file))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    if style != "bytes":
        tokens = ["<s>", "</s>", "▁", "a", "t", "▁a", *(f"<0x{n:02X}>" for n in range(256))]
        vocabulary = {token: n for n, token in enumerate(tokens)}
        backend = Backend(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
        backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    if style == "metaspace":
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    if style == "prepend":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        backend.normalizer = normalizers.Sequence(steps)
    backend.save(str(tiny_file))
    frozen = frozen_of(tiny_file, add_tokens=MARKERS)
    markers = [frozen.marker(marker, "") for marker in MARKERS]
    plain, rows = TextEncoder(frozen, REFERENCE), random_texts(200)
    encoded = InfillEncoder(plain, Fim(rate=1)).encode(rows)
    assert not encoded.notes["fim_left_whole"]
    found = [frozen.decode(reassembled(ids.tolist(), markers)) for ids in encoded.rows()]
    assert found == [frozen.decode(ids) for ids in plain.encode(rows).rows()]


def test_the_audit_sees_a_wrong_id_in_a_part(tiny_file, frozen_of):
    plain = TextEncoder(frozen_of(tiny_file, add_tokens=MARKERS), "fastokens")
    encoder, rows = InfillEncoder(plain, Fim(rate=1)), random_texts(20)
    encoded = encoder.encode(rows)
    Audit(encoder).check(rows, encoded)
    [(_, _, parts)] = encoded.made_from
    parts.ids = parts.ids + 1
    with pytest.raises(EngineMismatch):
        Audit(encoder).check(rows, encoded)


def test_what_cannot_be_rearranged_is_refused(project, tiny_file, frozen_of):
    project.write_rows("a.jsonl", ["a"])
    for source, message in [
        ({"fim": {}}, r"no control token '<fim_prefix>'. Give the tokenizer `add_tokens: \["),
        ({"fim": {}, "chat": "messages"}, "`fim` is for plain text"),
        ({"fim": {"prefix": "<s>", "middle": "<s>"}}, "three different tokens"),
    ]:
        sources = {"code": {"path": "a.jsonl"} | source}
        project.write_recipe(sources=sources, mixtures={"all": {"sources": ["code"]}})
        with pytest.raises(RecipeError, match=message):
            project.build()
    words = Backend(models.WordLevel({"<s>": 0, "</s>": 1, "a": 2, "t": 3, "at": 4}, "<s>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.save(str(tiny_file))
    with pytest.raises(RecipeError, match="cannot continue a word"):
        check_infilling(Fim(), frozen_of(tiny_file, add_tokens=MARKERS), "code", "words")
