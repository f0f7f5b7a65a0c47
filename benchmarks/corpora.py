"""Other shapes and sizes of a corpus. Each is made once in the work folder, and kept."""

import gzip
import itertools
import random
import sys
from contextlib import ExitStack
from functools import wraps

import orjson

COPIES = 10
SMALL_FILES = 5000


def kept(make):
    @wraps(make)
    def cached(corpus, work):
        folder = work / "corpora" / make.__name__
        if not folder.exists():
            partial = folder.with_suffix(".partial")
            partial.mkdir(parents=True, exist_ok=True)
            make(corpus, work, partial)
            partial.rename(folder)
        return folder

    return cached


def files_of(folder):
    return sorted(folder.glob("*.jsonl"))


def lines_of(*files):
    for file in files:
        with file.open("rb") as lines:
            yield from lines


@kept
def tenfold(corpus, work, out):
    """Every document of every copy is altered, so that no piece is reused."""
    for file in files_of(corpus):
        rows = [orjson.loads(line)["text"] for line in lines_of(file)]
        for copy in range(COPIES):
            with open(out / f"{file.stem}_{copy}.jsonl", "wb") as target:
                target.writelines(orjson.dumps({"text": f"{copy}. {t}"}) + b"\n" for t in rows)


@kept
def four_files(corpus, work, out):
    """`tenfold`, with a file for each file of the corpus."""
    files = files_of(tenfold(corpus, work))
    for original in files_of(corpus):
        with open(out / original.name, "wb") as target:
            target.writelines(lines_of(*(file for file in files if original.stem in file.name)))


@kept
def one_file(corpus, work, out):
    with open(out / "all.jsonl", "wb") as target:
        target.writelines(lines_of(*files_of(tenfold(corpus, work))))


@kept
def small_files(corpus, work, out):
    files = files_of(tenfold(corpus, work))
    total, written, number = sum(file.stat().st_size for file in files), 0, -1
    with ExitStack() as stack:
        for line in lines_of(*files):
            if written * SMALL_FILES // total > number:
                stack.close()
                number += 1
                target = stack.enter_context(open(out / f"{number:04}.jsonl", "wb"))
            written += target.write(line)


@kept
def gzipped(corpus, work, out):
    for file in files_of(tenfold(corpus, work)):
        (out / f"{file.name}.gz").write_bytes(gzip.compress(file.read_bytes(), 1))


@kept
def zstd(corpus, work, out):
    if sys.version_info >= (3, 14):
        from compression.zstd import compress
    else:
        from backports.zstd import compress

    for file in files_of(tenfold(corpus, work)):
        (out / f"{file.name}.zst").write_bytes(compress(file.read_bytes()))


@kept
def parquet(corpus, work, out):
    import pyarrow as pa
    import pyarrow.parquet as pq

    for file in files_of(tenfold(corpus, work)):
        table = pa.table({"text": [orjson.loads(line)["text"] for line in lines_of(file)]})
        pq.write_table(table, out / f"{file.stem}.parquet", row_group_size=1000)


@kept
def eighth(corpus, work, out):
    """Every eighth document, dealt into four even files, which is the peers' best case."""
    lines = list(itertools.islice(lines_of(*files_of(corpus)), 0, None, 8))
    for number in range(4):
        (out / f"{number}.jsonl").write_bytes(b"".join(lines[number::4]))


@kept
def sentencepiece_bpe(corpus, work, out):
    """A tokenizer in the manner of Llama 2, trained on the corpus: no split, and byte fallback."""
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Split("▁", "merged_with_next")
    reserved = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(
        vocab_size=32_000, special_tokens=reserved, max_token_length=16, show_progress=False
    )
    lines = lines_of(files_of(eighth(corpus, work))[0])
    tokenizer.train_from_iterator((orjson.loads(line)["text"] for line in lines), trainer)
    content = orjson.loads(tokenizer.to_str())
    content |= {"pre_tokenizer": None, "added_tokens": content["added_tokens"][:3]}
    (out / "tokenizer.json").write_bytes(orjson.dumps(content))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    (out / "tokenizer_config.json").write_bytes(orjson.dumps(config))


@kept
def chats(corpus, work, out):
    """Excerpts of the corpus as 100,000 chats of one to three exchanges."""
    rng = random.Random(0)
    texts = [orjson.loads(line)["text"] for line in lines_of(*files_of(eighth(corpus, work)))]

    def turn(role, longest):
        text = rng.choice(texts)
        start = rng.randrange(max(1, len(text) - longest))
        return {"role": role, "content": f"See: {text[start : start + rng.randint(20, longest)]}."}

    with open(out / "chats.jsonl", "wb") as target:
        for _ in range(100_000):
            pairs = [(turn("user", 300), turn("assistant", 1000)) for _ in range(rng.randint(1, 3))]
            target.write(orjson.dumps({"messages": [t for pair in pairs for t in pair]}) + b"\n")


def _short_texts(corpus, copies):
    for copy, line in itertools.product(range(copies), lines_of(*files_of(corpus))):
        text = orjson.loads(line)["text"]
        yield from (f"{copy}{text[at : at + 199]}" for at in range(0, len(text), 199))


@kept
def short_documents(corpus, work, out):
    """Five times the corpus, as documents of 200 characters, in files of 250,000."""
    texts = _short_texts(corpus, 5)
    for number in itertools.count():
        if not (lines := [orjson.dumps({"text": t}) for t in itertools.islice(texts, 250_000)]):
            return
        (out / f"{number:02}.jsonl").write_bytes(b"\n".join([*lines, b""]))


def _pages(corpus):
    """50,000 distinct texts of at most 4,000 characters."""
    texts = (orjson.loads(line)["text"] for line in lines_of(*files_of(corpus)))
    pages = (text[at : at + 4000] for text in texts for at in range(0, len(text), 4000))
    return [f"{number}. {page}" for number, page in enumerate(itertools.islice(pages, 50_000))]


@kept
def pages_as_files(corpus, work, out):
    for number, page in enumerate(_pages(corpus)):
        (out / f"{number:05}.txt").write_bytes(page.encode())


@kept
def pages_as_jsonl(corpus, work, out):
    lines = (orjson.dumps({"text": page}) + b"\n" for page in _pages(corpus))
    (out / "pages.jsonl").write_bytes(b"".join(lines))
