"""Pages whose similarity is known, and an oracle that shares no code with the product."""

import random

from tokassets_tests.kit import EOS


def page(seed, length=600):
    return "".join(random.Random(f"page {seed}").choices("abcdefghijklmnopqrstuvwxyz ", k=length))


def edited(text, edits, seed=0):
    """Change so many single letters. With bytes as tokens, each costs 5 shingles of both sides."""
    letters, rng = list(text), random.Random(f"edit {seed}")
    for place in rng.sample(range(0, len(text), 7), edits):
        letters[place] = rng.choice("ABCDEFGHIJKLMNOPQRSTUVWXYZ")
    return "".join(letters)


def jaccard(one, other):
    ones, others = ({text[n : n + 5] for n in range(len(text) - 4)} for text in (one, other))
    return len(ones & others) / len(ones | others)


def texts_of(project, key="mixture/all", split="train"):
    return [bytes(t for t in ids if t < EOS).decode() for ids in project.ids(key, split)]
