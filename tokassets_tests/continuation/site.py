"""A small site for the tests of runs. Page N has the text `page N` and the URL of `url_of(N)`."""

from tokassets_tests.kit import EOS

SOURCES = {"web": {"path": "web"}}
TAKEDOWN = {"drop": {"url": {"file": "gone.txt"}}}


def url_of(number):
    return f"https://site{number % 5}.org/{number}"


def write_pages(project, name, numbers):
    rows = [
        {"text": f"page {n:03}", "url": url_of(n), "lang": ("en", "fr")[n % 2], "n": n}
        for n in numbers
    ]
    project.write_rows(f"web/{name}.jsonl", rows)


def take_down(project, numbers, file="gone.txt"):
    (project.folder / file).write_text("".join(f"{url_of(n)}\n" for n in numbers))


def pages_in(project, key, split="train"):
    rows = project.ids(key, split)
    assert all(ids[-1] == EOS for ids in rows)
    return [int(bytes(ids[5:-1])) for ids in rows]


def stage(size=None, passes=1, **settings):
    """Return a mixture of the site, counted in documents."""
    buckets = {"web": {"weight": 1, "sources": ["web"], "max_passes": passes}}
    return {"buckets": buckets, "unit": "documents", "size": size} | settings


def write_stages(project, sources=SOURCES, **mixtures):
    exports = {name: {"from": name, "format": "megatron"} for name in mixtures}
    project.write_recipe(sources=sources, mixtures=mixtures, exports=exports)
