"""Attaching scores, the profile of a corpus, and the report of a run.

    python benchmarks/looking.py CORPUS WORK [scores profile run]

Rows of CORPUS have a `text` field.
"""

import base64
import hashlib
import json
import random
import shutil
import sys
from pathlib import Path

import corpora
import orjson
from speed import GPT2, measure, table

DOCUMENTS = 5_000_000
FILES = 10


def tokassets(project, *words):
    return measure("-m", "tokassets", *words, cwd=project)


def write_recipe(project, **sections):
    project.mkdir(parents=True, exist_ok=True)
    (project / "tokassets.yaml").write_text(json.dumps({"tokenizers": {"main": GPT2}} | sections))


def write_rows(file, rows):
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("wb") as target:
        target.writelines(orjson.dumps(row) + b"\n" for row in rows)


def show(name, timing, *more):
    cells = [name, f"{timing.seconds:.1f}", f"{timing.largest_mb:.0f}", *map(str, more)]
    print(f"| {' | '.join(cells)} |", flush=True)


def scores(corpus, work):
    shutil.rmtree(project := work / "scores", ignore_errors=True)
    size = DOCUMENTS // FILES

    def score(number, version):
        return (number * 2654435761 * (2 * version + 1)) % 1_000_003 / 200_000

    def write_corpus(folder, more):
        for part in range(FILES):
            numbers = range(part * size, (part + 1) * size)
            rows = ({"id": f"doc-{n:08}", "text": f"Page {n}."} | more(n) for n in numbers)
            write_rows(project / folder / f"{part}.jsonl", rows)

    def build(source):
        mixture = {"sources": "web", "keep": {"edu.score": {"top": 0.3}}}
        exports = {"train": {"from": "all", "format": "megatron"}}
        write_recipe(project, sources={"web": source}, mixtures={"all": mixture}, exports=exports)
        timing = tokassets(project, "build", "--json")
        result = json.loads(timing.output)
        files = sorted(Path(result["assets"]["megatron/train"]["path"]).glob("*.bin"))
        digest = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
        return timing, result["pieces_tokenized"], digest[:8]

    write_corpus("web", lambda n: {})
    write_recipe(project, sources={"web": {"path": "web"}}, mixtures={"all": {"sources": "web"}})
    tokassets(project, "build", "tokens/main/web")
    table(
        f"Scores of {DOCUMENTS:,} documents, to an export",
        "",
        "s",
        "MB",
        "Pieces tokenized",
        "Bytes",
    )
    for version, name in enumerate(["By key, one file in another order", "Replaced"]):
        numbers = (n * 7_000_003 % DOCUMENTS for n in range(DOCUMENTS))
        write_rows(
            project / "keyed.jsonl",
            ({"id": f"doc-{n:08}", "score": score(n, version)} for n in numbers),
        )
        show(name, *build({"path": "web", "fields": {"edu": {"path": "keyed.jsonl", "key": "id"}}}))
    write_corpus("parallel", lambda n: {"text": None, "score": score(n, 1)})
    show(
        "The same in parallel files",
        *build({"path": "web", "fields": {"edu": {"path": "parallel"}}}),
    )
    write_corpus("inline", lambda n: {"edu": {"score": score(n, 1)}})
    show("The same inline", *build({"path": "inline"}))


def junk(texts, rng):
    """Yield twenty each of spam, base64 and mojibake, made from some texts of the corpus."""
    accents = str.maketrans("aeiou", "àéîöü")
    for text in rng.sample([text for text in texts if len(text) > 3000], 20):
        words = rng.sample(text.split(), 4)
        yield text[:200] + f" buy cheap {' '.join(words)} now" * 150
        yield base64.b64encode(text[:3000].encode()).decode()
        yield text[:3000].translate(accents).encode().decode("cp1252", "replace")


def profile(corpus, work):
    """The corpus as one source, with scores; and its English, with junk planted in it."""
    project, rng = work / "profile", random.Random(0)
    for file in corpora.files_of(corpus):
        texts = [orjson.loads(line)["text"] for line in corpora.lines_of(file)]
        texts += [*junk(texts, rng)] if file.stem == "english" else []
        rows = (
            {"text": text, "domain": file.stem, "score": round(rng.gauss(2, 1), 3), "id": n}
            for n, text in enumerate(texts)
        )
        write_rows(project / "data" / file.name, rows)
    sources = {"web": {"path": "data"}, "english": {"path": "data/english.jsonl"}}
    write_recipe(project, sources=sources, mixtures={name: {"sources": name} for name in sources})
    tokassets(project, "build", *(f"tokens/main/{name}" for name in sources))
    shutil.rmtree(project / "store/annotations", ignore_errors=True)
    table("The profile", "", "s", "MB")
    show("The corpus", tokassets(project, "report", "tokens/main/web", "--out", "web.html"))
    show("Again", tokassets(project, "report", "tokens/main/web", "--out", "web.html"))
    tokassets(project, "report", "tokens/main/english", "--out", "english.html")


def run(corpus, work):
    table("The report of three stages", "", "s", "MB", "Tokens", "Documents")
    for name, folder, size in (
        ("The corpus", corpus, 10**8),
        ("Ten times", corpora.tenfold(corpus, work), 10**9),
    ):
        project, domains = work / f"run-{size}", [file.stem for file in corpora.files_of(corpus)]
        sources = {domain: {"path": str(folder / f"{domain}*.jsonl")} for domain in domains}
        mixtures, after = {}, {"holdout": "1M"}
        for stage, share in (("general", 70), ("anneal", 20), ("long", 10)):
            buckets = {
                d: {"weight": 1 + len(stage) * n % 3, "sources": d, "max_passes": 9}
                for n, d in enumerate(domains)
            }
            mixtures[stage] = {"buckets": buckets, "size": size * share // 100} | after
            after = {"after": stage}
        write_recipe(project, sources=sources, mixtures=mixtures)
        tokassets(project, "build")
        timing = tokassets(project, "report", "mixture/long", "--json", "--out", "report.html")
        figures = json.loads(timing.output)
        show(name, timing, f"{figures['tokens']:,}", f"{figures['documents']:,}")


if __name__ == "__main__":
    for section in sys.argv[3:] or ["scores", "profile", "run"]:
        globals()[section](*(Path(word).resolve() for word in sys.argv[1:3]))
