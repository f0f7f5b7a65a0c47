"""Items of made-up words, and pages to plant them in."""

import random


def words(seed, count):
    rng = random.Random(seed)
    return " ".join(
        "".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=rng.randint(3, 8)))
        for _ in range(count)
    )


def chinese(seed, count):
    rng = random.Random(seed)
    return "".join(chr(rng.randrange(0x4E00, 0x9FA0)) for _ in range(count))


def page(text):
    return f"{words(f'before {text}', 6)}.\n{text}\n{words(f'after {text}', 6)}."


def decontaminated(project, items, pages, source=None, web=None, **mixture):
    """Builds `pages` against `items`, and gives the outcomes."""
    project.write_rows("items.jsonl", items)
    project.write_rows("web/a.jsonl", pages)
    project.write_recipe(
        sources={
            "web": {"path": "web"} | (web or {}),
            "quiz": {"path": "items.jsonl"} | (source or {}),
        },
        mixtures={"m": {"sources": ["web"], "decontaminate": ["quiz"]} | mixture},
    )
    return project.build()


def dropped(project):
    """By the row of each document that was left out, the row of its item."""
    return {one["row"]: one["item"] for one in project.json("overlaps", "mixture/m")}
