"""Plants a benchmark's questions in a corpus, and prints what tokassets and datatrove find.

    pip install datatrove==0.10.1 spacy regex orjson "xxhash<4"   # in an environment of its own
    python benchmarks/decontamination.py CORPUS ITEMS WORK [SECTION ...]

Rows of CORPUS have a `text` field, and those of the JSONL file ITEMS a `question` and `choices`.
`--peer-python` names the interpreter of that environment. WORK takes about 12
times the corpus's size.
"""

import argparse
import html
import json
import operator
import random
import re
import resource
import shutil
import subprocess
import sys
import textwrap
import time
from functools import cached_property
from pathlib import Path

import corpora
import orjson

GPT2 = "openai-community/gpt2"
FAMILIES = {
    "Byte-level BPE": GPT2,
    "SentencePiece BPE": None,
    "Unigram": "google-t5/t5-small",
    "WordPiece": "google-bert/bert-base-uncased",
}
TEMPLATE = "{{ question }}\n{{ choices | join('\n') }}"
SAMPLE_SHARE = 40  # one document in so many is read by datatrove, and by the slower tokenizers
SOUGHT = "the quick brown fox jumps over the lazy dog"


def middle_word(question, change):
    words = question.split()
    words[len(words) // 2] = change(words[len(words) // 2])
    return " ".join(words)


def typeset(question):
    marks = {"'": "’", '"': "”", "-": "–", " ": "\u00a0"}
    return question.translate(str.maketrans(marks)).replace("fi", "ﬁ").replace("fl", "ﬂ")


FORMS = {
    "Verbatim": lambda q, choices: q,
    "Wrapped and quoted": lambda q, _: textwrap.indent(textwrap.fill(q, 36), "> "),
    "Hyphenated at line ends": lambda q, _: re.sub(r"(.{30}.*?\w\w)(\w\w)", "\\1-\n\\2", q),
    "Upper case": lambda q, _: q.upper(),
    "Lower case, no punctuation": lambda q, _: re.sub(r"[^\w\s]", "", q.lower()),
    "Typeset: ligatures, no-break spaces": lambda q, _: typeset(q),
    "Markdown": lambda q, _: f"### 7. {middle_word(q, '**{}**'.format)}",
    "HTML, with entities": lambda q, _: f"<p>{'<br>'.join(textwrap.wrap(html.escape(q), 60))}</p>",
    "JSON, with line breaks": lambda q, _: json.dumps({"q": textwrap.fill(q, 50)}),
    "A quiz, options reversed": lambda q, choices: (
        f"12) {q}" + "".join(f"\n  ({n}) {c}" for n, c in zip("abcde", choices[::-1], strict=False))
    ),
}
OTHER_FORMS = {
    "A tag around its middle word": lambda q, _: middle_word(q, "<em>{}</em>".format),
    "Its middle word replaced": lambda q, _: middle_word(q, lambda word: "thing"),
    "Only its first third (should stay)": lambda q, _: q[: len(q) // 3],
}


def table(title, *header):
    print(f"\n{title}\n\n| {' | '.join(header)} |\n|---|{'--:|' * (len(header) - 1)}", flush=True)


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def rows_of(*files):
    return [orjson.loads(line) for line in corpora.lines_of(*files)]


def write_rows(file, rows):
    file.write_bytes(b"".join(orjson.dumps(one) + b"\n" for one in rows))


def datatrove(work):
    """Its filter, with the 12-grams of questions too, and every choice taken as an answer."""
    import numpy as np
    from datatrove.data import Document
    from datatrove.pipeline.decont import n_grams

    config = n_grams.NGramsDecontConfig(find_query_ngrams=True)
    (work / "index").mkdir(exist_ok=True)
    step = n_grams.NGramsDecontFilter(str(work / "index"), config)
    hashes = [
        one
        for item in rows_of(work / "items.jsonl")
        for choice in item[
            "choices"
        ]  # the indexer's class needs lighteval, and its method does not
        for one in n_grams.NGramsDecontIndexer.compute_hashes(step, choice, item["question"])
    ]
    np.array(hashes, config.hash_config.np_descr).tofile(work / "index/items.index.hashes")

    def dropped(name):
        texts = [one["text"] for one in rows_of(work / name)]
        return [
            n for n, text in enumerate(texts) if step.filter(Document(text, str(n))) is not True
        ]

    planted, started = dropped("planted.jsonl"), time.process_time()
    sample = dropped("sample.jsonl")
    print(json.dumps([planted, sample, time.process_time() - started]))


class Bench:
    def __init__(self, corpus, items, work, peer_python):
        self.corpus, self.work, self.peer_python = corpus.resolve(), work.resolve(), peer_python
        self.items = rows_of(items)
        self.work.mkdir(parents=True, exist_ok=True)
        write_rows(self.work / "items.jsonl", self.items)
        texts = [one["text"] for one in rows_of(*corpora.files_of(corpus))]
        write_rows(self.work / "sample.jsonl", ({"text": text} for text in texts[::SAMPLE_SHARE]))
        rng, pages = random.Random(0), []
        for form in (FORMS | OTHER_FORMS).values():
            for item in self.items:
                page, planted = rng.choice(texts)[:600], form(item["question"], item["choices"])
                cut = page.find("\n", 200) + 1
                pages.append({"text": f"{page[:cut]}{planted}\n{page[cut:]}"})
        write_rows(self.work / "planted.jsonl", pages)
        letters = (sum(map(str.isalnum, item["question"])) for item in self.items)
        self.long = [n for n, count in enumerate(letters) if count >= 32]

    def recipe(self, tokenizer, corpus, **more):
        sources = {"corpus": {"path": corpus}, "planted": {"path": "planted.jsonl"}}
        mixture = {"sources": [*sources], "decontaminate": ["items"], "end_document": None}
        return {
            "tokenizers": {"main": tokenizer},
            "sources": sources | {"items": {"path": "items.jsonl", "template": TEMPLATE}},
            "mixtures": {"all": mixture},
        } | more

    def build(self, recipe, key, inline=False):
        """Below Dagster. Gives the graph, and this process's CPU seconds for that asset alone."""
        from tokassets.compute.pool import InlinePool
        from tokassets.recipe.graph import Graph
        from tokassets.recipe.runner import Runner

        (self.work / "tokassets.yaml").write_text(json.dumps(recipe))
        graph = Graph(self.work)
        with Runner(graph, graph.open_pool()) as runner:
            runner.expect(upstream := [*graph.stage(key).upstream])
            for other in upstream:
                runner.build(other)
        with Runner(graph, InlinePool() if inline else graph.open_pool()) as runner:
            started = time.process_time()
            runner.build(key)
            return graph, time.process_time() - started

    def scan(self, recipe):
        """The rows dropped of each source, the tokens scanned, and the CPU seconds that it took."""
        store = self.store
        for kind in ("overlaps", "annotations"):  # so that nothing is reused
            store.remove_folder(kind)
        graph, seconds = self.build(recipe, "overlaps/all", inline=True)
        stage, dropped = graph.stage("overlaps/all"), {"corpus": [], "planted": []}
        for overlap in stage.built().dropped(store):
            dropped[overlap.source].append(overlap.row)
        sizes = {name: shards.built().ledger.written for name, shards in stage.corpus.items()}
        return dropped, sizes, seconds

    @cached_property
    def store(self):
        from tokassets.store.files import Store

        return Store(str(self.work / "store"))

    @cached_property
    def peer(self):
        script = (
            f"import pathlib, decontamination as d; d.datatrove(pathlib.Path({str(self.work)!r}))"
        )
        command = [self.peer_python, "-c", script]
        done = subprocess.run(
            command, cwd=Path(__file__).parent, stdout=subprocess.PIPE, check=True
        )
        return json.loads(done.stdout.splitlines()[-1])

    def tokenizer(self, family):
        return FAMILIES[family] or str(corpora.sentencepiece_bpe(self.corpus, self.work))


def recall(bench):
    """Each tokenizer on the planted pages and a sample; `whole` has the false hits in all."""
    results = {
        family: bench.scan(bench.recipe(bench.tokenizer(family), "sample.jsonl"))[0]
        for family in FAMILIES
    }
    results["datatrove"] = {"planted": bench.peer[0], "corpus": bench.peer[1]}
    count, long = len(bench.items), bench.long
    table(f"Dropped, of {len(long)} questions with 32 letters or digits", "Planted", *results)
    for place, form in enumerate(FORMS | OTHER_FORMS):
        wanted = {place * count + n for n in long}
        row(form, *(len(wanted & {*dropped["planted"]}) for dropped in results.values()))
    sample = len(rows_of(bench.work / "sample.jsonl"))
    row(f"None: {sample:,} of the corpus's own", *(len(d["corpus"]) for d in results.values()))


def speed(bench):
    table("Scanning, GPT-2", "Tool", "Documents", "Dropped", "CPU s", "M tokens a CPU s")
    recipe = bench.recipe(GPT2, "sample.jsonl")
    recipe["mixtures"]["all"]["sources"] = ["corpus"]
    sample = bench.build(recipe, "tokens/main/corpus")[0].stage("tokens/main/corpus").built()
    recipe["sources"]["corpus"]["path"] = str(bench.corpus / "*.jsonl")
    dropped, sizes, seconds = bench.scan(recipe)
    results = {
        "tokassets": (sizes["corpus"], dropped["corpus"], seconds),
        "datatrove": (sample.ledger.written, *bench.peer[1:]),
    }
    for tool, (size, rows, took) in results.items():
        row(tool, f"{size.rows:,}", len(rows), f"{took:.1f}", f"{size.tokens / took / 1e6:.3g}")


def whole(bench):
    """Tokenizing with these takes minutes."""
    table("The whole corpus", "Tokenizer", "Documents", "Dropped", "M tokens a CPU s")
    for family in FAMILIES:
        recipe = bench.recipe(bench.tokenizer(family), str(bench.corpus / "*.jsonl"))
        recipe["mixtures"]["all"]["sources"] = ["corpus"]
        dropped, sizes, seconds = bench.scan(recipe)
        size = sizes["corpus"]
        row(family, f"{size.rows:,}", len(dropped["corpus"]), f"{size.tokens / seconds / 1e6:.1f}")


def usage():
    """This process's CPU seconds, and its peak resident MB."""
    status = Path("/proc/self/status").read_text()
    return time.process_time(), int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1000


def memory(bench):
    """Items of 40 words, drawn as often as the corpus has them."""
    from tokassets.compute.pool import LocalPool
    from tokassets.recipe.runner import Runner

    if not (file := bench.work / "million.jsonl").exists():
        words = re.findall("[A-Za-z]+", (bench.work / "sample.jsonl").read_text("utf-8"))
        rng = random.Random(0)
        write_rows(file, ({"text": " ".join(rng.choices(words, k=40))} for _ in range(1_000_000)))
    recipe = bench.recipe(GPT2, str(bench.corpus / "*.jsonl"))
    recipe["sources"]["items"] = {"path": file.name}
    graph, _ = bench.build(recipe, "tokens/main/planted")
    bench.build(recipe, "tokens/main/corpus")
    bench.build(recipe, "raw/items")
    shutil.rmtree(bench.work / "store/items", ignore_errors=True)
    title = f"1M items ({file.stat().st_size / 1e6:.0f} MB) against the corpus, with one worker"
    table(title, "Asset", "CPU s", "Peak MB")
    from decontamination import usage  # under a name that a worker can import

    for key in ("items/main/items", "overlaps/all"):
        with Runner(graph, pool := LocalPool(1)) as runner:
            runner.build(key)
            [(seconds, peak)] = pool.map(operator.call, [usage])
        row(key, f"{seconds:.0f}", f"{peak:,.0f}")


def find(bench):
    """The corpus's files, tokenized nine times, as the sources of one mixture."""
    path = str(bench.corpus / "*.jsonl")
    sources = {f"copy{n}": {"path": path, "drop": {"copy": [str(n)]}} for n in range(9)}
    recipe = bench.recipe(GPT2, path, sources=sources, mixtures={"all": {"sources": [*sources]}})
    graph, _ = bench.build(recipe, "mixture/all")
    tokens = graph.stage("mixture/all").built().ledger.read.tokens
    table(f"`tokassets find` in {tokens / 1e9:.2f}B tokens", "Option", "Hits", "s", "CPU s")
    for options in ([], ["--exact"]):
        command = [sys.executable, "-m", "tokassets", "find", "mixture/all", SOUGHT, "--json"]
        started = time.perf_counter()
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        done = subprocess.run([*command, *options], cwd=bench.work, capture_output=True, check=True)
        used = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
        took = time.perf_counter() - started
        row(" ".join(options) or "None", len(json.loads(done.stdout)), f"{took:.1f}", f"{used:.1f}")


SECTIONS = {section.__name__: section for section in (recall, speed, find, memory, whole)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("corpus", "items", "work"):
        parser.add_argument(name, type=Path)
    parser.add_argument(
        "sections", nargs="*", help=f"Of {', '.join(SECTIONS)}; by default the first three."
    )
    parser.add_argument("--peer-python", default=sys.executable)
    arguments = parser.parse_args()
    bench = Bench(arguments.corpus, arguments.items, arguments.work, arguments.peer_python)
    for name in arguments.sections or [*SECTIONS][:3]:
        SECTIONS[name](bench)
