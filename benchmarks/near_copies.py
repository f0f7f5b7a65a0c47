"""`dedup: near`: what it finds, what it wrongly removes, and what it costs, beside datatrove.

    python benchmarks/near_copies.py CORPUS WORK [SECTION...] [--peer-python PYTHON]

The sections are recall, speed, scale, hard and peer.
Rows of CORPUS have a `text` field, and each file is one domain. The oracle is the Jaccard
similarity of Python's sets of five GPT-2 ids, from `tokenizers`. CPU time is that of all processes.
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
from collections import Counter
from functools import cache
from pathlib import Path

import corpora
import orjson
from speed import GPT2, measure, table

BANDS = {"0.8 to 0.9": (0.8, 0.9), "0.9 and up": (0.9, 1)}
PLANTED = 300  # in each band of each domain


@cache
def tokenizer():
    from tokenizers import Tokenizer

    return Tokenizer.from_pretrained(GPT2)


def shingles(text):
    ids = tokenizer().encode(text).ids
    return set(zip(*(ids[n:] for n in range(5)), strict=False))


def jaccard(one, other):
    ones, others = shingles(one), shingles(other)
    return len(ones & others) / max(1, len(ones | others))


def texts_in(file):
    return [orjson.loads(line)["text"] for line in corpora.lines_of(file)]


def write_texts(file, texts):
    file.parent.mkdir(parents=True, exist_ok=True)
    rows = ({"text": text, "id": f"{file.stem}/{n}"} for n, text in enumerate(texts))
    file.write_bytes(b"".join(orjson.dumps(row) + b"\n" for row in rows))


def planted_copies(texts, rng, count):
    """Return, by band, texts each with a copy that has stretches of others written over it."""
    pool, copies = (
        [t for t in dict.fromkeys(texts) if 400 < len(t) < 12_000],
        {b: [] for b in BANDS},
    )
    for text in rng.sample(pool, len(pool)):
        copy, share = text, rng.uniform(0.005, 0.11)
        for _ in range(edits := rng.randint(1, 6)):
            size = max(1, int(share * len(text) / edits))
            at, other = rng.randrange(len(text) - size), rng.choice(pool)
            copy = copy[:at] + other[len(other) // 2 :][:size] + copy[at + size :]
        similarity = jaccard(text, copy)
        for band, (low, high) in BANDS.items():
            if low <= similarity < high and len(copies[band]) < count:
                copies[band].append((text, copy))
        if all(len(own) == count for own in copies.values()):
            break
    return copies


def project_of(work, name, *folders):
    """Return a project whose sources are tokenized, and whose mixture is not built."""
    project = work / name
    project.mkdir(parents=True, exist_ok=True)
    sources = {f"s{n}": {"path": str(folder / "*.jsonl")} for n, folder in enumerate(folders)}
    recipe = {"tokenizers": {"main": GPT2}, "sources": sources}
    recipe["mixtures"] = {"all": {"sources": [*sources], "dedup": "near"}}
    (project / "tokassets.yaml").write_text(json.dumps(recipe))
    build(project, [f"tokens/main/{source}" for source in sources])
    for kind in ("annotations", "copies", "mixtures"):
        shutil.rmtree(project / "store" / kind, ignore_errors=True)
    return project


def build(project, keys=None):
    return measure("-c", f"import tokassets; tokassets.build('.', {keys!r})", cwd=project)


def command(project, *words):
    words = [sys.executable, "-m", "tokassets", *words, "--json"]
    return json.loads(subprocess.check_output(words, cwd=project))


def tokens_of(project):
    manifests = project.glob("store/tokens/*/manifest.json")
    return sum(json.loads(file.read_text())["ledger"]["written"]["tokens"] for file in manifests)


def with_planted(corpus, folder, step, count):
    """Write every `step`th document and copies of some. Return those by domain and band."""
    planted = {}
    for file in corpora.files_of(corpus):
        write_texts(folder / "a" / file.name, texts := texts_in(file)[::step])
        planted[file.stem] = planted_copies(texts, random.Random(file.stem), count)
        write_texts(
            folder / "b" / file.name,
            [copy for own in planted[file.stem].values() for _, copy in own],
        )
    return planted


def removals_in(project, folder):
    """Return each removed text with the one that stays for it."""
    read = cache(lambda source, file: texts_in(folder / "ab"[int(source[1])] / file))
    removed = command(
        project, "sample", "mixture/all", "--dropped", "near_duplicate", "-n", "99999"
    )
    return [
        [read(place["source"], place["file"])[place["row"]] for place in (one, one["kept"])]
        for one in removed
    ]


def found(pairs, gone):
    """A pair is found unless both of its texts stay."""
    return f"{sum(not gone.isdisjoint(pair) for pair in pairs)} of {len(pairs)}"


def recall(options):
    folder = options.work / "planted"
    planted = with_planted(options.corpus, folder, 1, PLANTED)
    build(project := project_of(options.work, "recall", folder / "a", folder / "b"))
    removed = removals_in(project, folder)
    gone = {text for text, _ in removed}
    table("Planted pairs that were found", "Domain", *BANDS)
    for domain, by_band in planted.items():
        cells = [found(pairs, gone) for pairs in by_band.values()]
        print(f"| {domain} | {' | '.join(cells)} |")
    least = min(jaccard(*pair) for pair in removed)
    print(f"\nOf all {len(removed):,} removals, the least similarity is {least:.4f}.")


@corpora.kept
def ten_unlike(corpus, work, out):
    """Each copy has the words or, with few spaces, the letters in an order of its own."""
    for file in corpora.files_of(corpus):
        texts = texts_in(file)
        for copy in range(corpora.COPIES):
            parts = (text.split(" ") if file.stem != "chinese" else [*text] for text in texts)
            joint = " " if file.stem != "chinese" else ""
            others = (
                joint.join(part for start in range(copy + 1) for part in own[start :: copy + 1])
                for own in parts
            )
            write_texts(out / f"{file.stem}_{copy}.jsonl", others)


def costs(options, title, folders):
    table(title, "Corpus", "M tokens", "Removed", "s", "CPU s", "M tokens a CPU second", "MB")
    for name, folder in folders.items():
        project = project_of(options.work, folder.name, folder)
        timing, tokens = build(project), tokens_of(project) / 1e6
        [manifest] = project.glob("store/mixtures/*/manifest.json")
        removed = json.loads(manifest.read_text())["ledger"]["dropped"].get("near_duplicate", {})
        cpu = timing.cpu_seconds
        cells = [f"{tokens:,.0f}", f"{removed.get('rows', 0):,}", f"{timing.seconds:.1f}"]
        cells += [f"{cpu:.1f}", f"{tokens / cpu:.1f}", f"{timing.largest_mb:.0f}"]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def speed(options):
    costs(options, "From the shards to the mixture", {"As it is": options.corpus})


def scale(options):
    corpus, work = options.corpus, options.work
    folders = {"As it is": corpus, "Ten times, unlike": ten_unlike(corpus, work)}
    costs(
        options,
        "From the shards to the mixture",
        folders | {"Ten times, each near": corpora.tenfold(corpus, work)},
    )


def hard(options):
    rng, folders = random.Random(0), {}
    words = sorted(
        {
            w
            for t in texts_in(corpora.files_of(options.corpus)[-1])
            for w in t.split()
            if w.isalpha()
        }
    )
    template, page = (rng.choices(words, k=count) for count in (180, 300))

    def near_copy():
        at = rng.randrange(len(page))
        return [*page[:at], *rng.choices(words, k=2), *page[at + 1 :]]

    shapes = {
        "20,000 with a 60% template": (20_000, lambda: template + rng.choices(words, k=120)),
        "10,000 near copies of a page": (10_000, near_copy),
        "100,000 near copies of a page": (100_000, near_copy),
    }
    for number, (name, (count, make)) in enumerate(shapes.items()):
        folders[name] = options.work / "corpora" / f"hard{number}"
        write_texts(folders[name] / "a.jsonl", (" ".join(make()) for _ in range(count)))
    costs(options, "Hard shapes", folders)


def peer(options):
    shutil.rmtree(folder := options.work / "beside", ignore_errors=True)
    planted = with_planted(options.corpus, folder, 2, 60)
    project = project_of(options.work, "peer", folder / "a", folder / "b")
    timings = {"tokassets": build(project)}
    timings["datatrove"] = measure(
        Path(__file__).resolve().with_name("datatrove_minhash.py"),
        folder,
        python=options.peer_python,
    )
    rows = map(orjson.loads, corpora.lines_of(*folder.glob("datatrove/removed/*.jsonl")))
    removed = {"tokassets": {text for text, _ in removals_in(project, folder)}}
    removed["datatrove"] = {row["text"] for row in rows}
    sets = {text: shingles(text) for file in folder.glob("[ab]/*.jsonl") for text in texts_in(file)}
    copied = {
        t for file in folder.glob("a/*.jsonl") for t, n in Counter(texts_in(file)).items() if n > 1
    }

    def has_survivor(text, gone):
        own = sets[text]
        others = (sets[t] for t in sets if t not in gone and 0.8 <= len(sets[t]) / len(own) <= 1.25)
        return any(
            (shared := len(own & other)) >= 0.8 * (len(own) + len(other) - shared)
            for other in others
        )

    table(
        "Every other document, with planted copies",
        "",
        "CPU s",
        *BANDS,
        "Removed",
        "With no survivor at 0.8",
    )
    for name, gone in removed.items():
        bands = [[pair for own in planted.values() for pair in own[band]] for band in BANDS]
        wrong = sum(not has_survivor(text, gone) for text in gone - copied)
        cells = [
            f"{timings[name].cpu_seconds:.1f}",
            *(found(pairs, gone) for pairs in bands),
        ]
        print(f"| {name} | {' | '.join(cells)} | {len(gone - copied):,} | {wrong:,} |")
    print(f"\nThat is {tokens_of(project):,} tokens.")


def main():
    sections = {section.__name__: section for section in (recall, speed, scale, hard, peer)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    for name in ("corpus", "work"):
        parser.add_argument(name, type=lambda path: Path(path).resolve())
    parser.add_argument("sections", nargs="*", default=["recall", "scale", "hard"])
    parser.add_argument("--peer-python")
    options = parser.parse_args()
    for name in options.sections:
        sections[name](options)


if __name__ == "__main__":
    main()
