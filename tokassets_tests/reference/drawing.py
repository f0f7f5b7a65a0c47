"""Draws corpora and recipes that combine every filter, and writes them into a project."""

import csv
import math
import random
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
from hypothesis import strategies as st

from tokassets_tests.reference.model import World, attached_score, settings_of

SOURCES = ("web", "wiki", "exam")
SITES = [f"site{number}.org" for number in range(5)]
LANGUAGES = ["en", "en", "de", "fr", None, ""]
TITLES = [b"home", b"about", b"news", b"caf\xe9"]  # the last is not UTF-8
ACCEPTED = ["replanning", "kept_in_validation", "lost_validation"]
LISTS = {"sites.txt": SITES[:1], "pages.txt": [f"https://www.{SITES[1]}/1"]}


def _sentence(seed):
    """Return a text that shares no passage with that of any other seed."""
    rng = random.Random(seed)
    words = ("".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=6)) for _ in range(20))
    return " ".join(words)[: rng.randrange(70, 130)].strip()


def rows_of(seed, source, count=14):
    """Return rows of which some are copies, and some are or hold a question of `exam`."""
    rng, rows = random.Random(f"{source} {seed}"), []
    for _ in range(count):
        question = _sentence(f"exam {rng.randrange(40)}")
        text = _sentence(f"page {rng.randrange(150)}")
        if source == "exam" or rng.random() < 0.15:
            text = question
        elif rng.random() < 0.15:
            text = f"{text} {question}"
        elif rng.random() < 0.3:
            text = _sentence(f"page {rng.randrange(4)}") + rng.choice(["", "!"])
        score = random.Random(text).random()  # so only copies tie
        rows.append(
            {
                "text": text,
                "lang": rng.choice(LANGUAGES),
                "score": rng.choice([score] * 5 + [math.nan]),
                "url": f"https://www.{rng.choice(SITES)}/{rng.randrange(20)}",
                "title": rng.choice(TITLES),
            }
        )
    return rows


def _some_of(draw, choices):
    return {name: draw(values) for name, values in choices.items() if draw(st.booleans())}


def _conditions(draw, is_source):
    """Return a `keep` and a `drop`, either of which may be empty."""
    bounds = [{"min": 0.2}, {"below": 0.8}]
    if not is_source:
        bounds.append({"top": 0.7})
    urls = [{"file": "sites.txt", "match": "domain"}, {"file": "pages.txt", "match": "prefix"}]
    drop = {
        "lang": st.sampled_from([["fr"], [None], ["de", None]]),
        "url": st.sampled_from(urls),
    }
    if not is_source:  # a source refuses a row if a field that it reads is not UTF-8
        drop["title"] = st.just(["about"])
    keep = {"score": st.sampled_from(bounds), "lang": st.just(["en", "de", None])}
    if not is_source:
        keep |= {"edu.score": st.just({"min": 15}), "measured.tokens": st.just({"below": 200})}
    verb = draw(st.sampled_from([None, "drop", "drop", "keep"]))
    if verb is None:
        return {}
    return {verb: _some_of(draw, drop if verb == "drop" else keep)}


def _buckets(draw, is_sized):
    layouts = [[["web"]], [["web", "wiki"]], [["wiki"], ["web"]], [["web"], ["web", "wiki"]]]
    layouts += [[["exam"]], [["exam", "wiki"]]]
    buckets = {}
    for number, sources in enumerate(layout := draw(st.sampled_from(layouts))):
        bucket = {"sources": sources} | _conditions(draw, is_source=False)
        if number == 0 and layout == layouts[3]:
            bucket["max_tokens"] = 100  # or nothing of `web` would be left for the next
        passes = draw(st.integers(1, 3))
        bucket |= {"weight": number + 1, "max_passes": passes} if is_sized else {"passes": passes}
        if is_sized and number == 1 and draw(st.integers(0, 3)) == 0:
            bucket["weight"] = 0
        if not is_sized and draw(st.integers(0, 4)) == 0:
            bucket["by"] = "lang"
        buckets[f"b{number}"] = bucket
    return buckets


@st.composite
def mixtures(draw, earlier):
    """Draw a mixture, which may depend on the `earlier` ones."""
    is_sized = draw(st.integers(0, 3)) == 0
    mixture = {"unit": "documents", "buckets": _buckets(draw, is_sized)}
    mixture |= _conditions(draw, is_source=False)
    mixture |= _some_of(draw, {"dedup": st.sampled_from([True, "near"]), "min_tokens": st.just(80)})
    mixture |= _some_of(draw, {"seed": st.integers(0, 3), "shuffle": st.booleans()})
    if is_sized:
        mixture["size"] = 4
    if not any("exam" in bucket["sources"] for bucket in mixture["buckets"].values()):
        mixture |= _some_of(
            draw, {"decontaminate": st.just(["exam"]), "exclude": st.just(["exam"])}
        )
    holding = [name for name in earlier if isinstance(earlier[name].get("holdout"), int)]
    links = [{}, {"holdout": 2}, *({"holdout": name} for name in holding)]
    links += [{"exclude": [f"{name}/validation"]} for name in holding]
    if not any("by" in bucket for bucket in mixture["buckets"].values()):
        links += [{"after": name} for name in earlier]
    mixture |= draw(st.sampled_from(links)) | {"accept": ACCEPTED}
    if lifted := "after" in mixture and _lifted(draw, mixture, earlier):
        mixture["lift"] = lifted
    return mixture


def _lifted(draw, mixture, earlier):
    """Return what a later stage ends: what it must in order to build, and perhaps more."""
    handed_on = settings_of(World({}, {"mixtures": earlier}), mixture["after"])
    is_exam = any("exam" in bucket["sources"] for bucket in mixture["buckets"].values())
    lifted = [
        setting
        for setting in ("drop", "keep", "dedup", "exclude", "decontaminate")
        if handed_on.get(setting)
        if (is_exam and setting in ("exclude", "decontaminate")) or draw(st.integers(0, 3)) == 0
    ]
    before = earlier[mixture["after"]]["buckets"]
    return lifted + [f"{name}.drop.{f}" for name in before for f in before[name].get("drop", {})]


@st.composite
def worlds(draw):
    seed, corpus, sources = draw(st.integers(0, 999)), {}, {}
    for source in SOURCES:
        suffix = draw(st.sampled_from(["parquet", "jsonl", "csv"]))
        stems = ["train", "test"] if source == "exam" else ["a", "b"]
        corpus[source] = {f"{stem}.{suffix}": rows_of(f"{seed} {stem}", source) for stem in stems}
        sources[source] = {"path": source, "fields": {"edu": {"path": "edu.jsonl", "key": "text"}}}
        if draw(st.integers(0, 2)) == 0:
            sources[source] |= _conditions(draw, is_source=True)
    drawn = {}
    for number in range(draw(st.integers(1, 3))):
        drawn[f"m{number}"] = draw(mixtures(dict(drawn)))
    lists = {name: [*values] for name, values in LISTS.items()}
    return World(corpus, {"sources": sources, "mixtures": drawn}, lists)


def _write_file(project, name, rows):
    path = project.folder / name
    if name.endswith(".parquet"):
        table = pa.Table.from_pylist(rows)
        titles = table["title"].combine_chunks().view(pa.string())  # unchecked, as writers do
        pq.write_table(
            table.set_column(table.schema.get_field_index("title"), "title", titles), path
        )
        return
    rows = [row | {"title": row["title"].decode(errors="replace")} for row in rows]
    if name.endswith(".jsonl"):
        project.write_rows(name, rows)
        return
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, [*rows[0]])
        writer.writeheader()
        for row in rows:
            writer.writerow(row | {"score": "" if math.isnan(row["score"]) else row["score"]})


def write(world, project):
    """Make the project's files those of the world. Each mixture gets an export of its name."""
    for source, files in world.corpus.items():
        shutil.rmtree(project.folder / source, ignore_errors=True)
        (project.folder / source).mkdir()
        for name, rows in files.items():
            _write_file(project, f"{source}/{name}", rows)
    texts = {
        row["text"] for files in world.corpus.values() for rows in files.values() for row in rows
    }
    project.write_rows(
        "edu.jsonl", [{"text": t, "score": attached_score(t)} for t in sorted(texts)]
    )
    for name, values in world.lists.items():
        (project.folder / name).write_text("".join(f"{value}\n" for value in values))
    exports = {name: {"from": name, "format": "megatron"} for name in world.recipe["mixtures"]}
    project.write_recipe(**world.recipe, exports=exports)
