"""The reference model: which texts may be in each split of a mixture, and how often.

It is the documented behaviour in lists and sets, and imports nothing of the product. A corpus is
`{source: {file name: rows}}`, and a recipe is its YAML as a dict. The tokenizer gives a token for
each byte, and every mixture counts in documents. Each new feature adds its lines here.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from fractions import Fraction
from urllib.parse import urlsplit

HELD_OUT_FILE = "test"  # beside a file named `train`, it is not trained on


@dataclass(frozen=True, eq=False)
class Document:
    source: str
    file: str
    number: int
    row: dict

    @property
    def text(self):
        return self.row["text"]

    @property
    def tokens(self):
        return len(self.text.encode()) + 1  # with its end marker

    def value(self, name):
        """`edu` is a table of scores by text, which every source attaches."""
        if name == "edu.score":
            return attached_score(self.text)
        return self.tokens - 1 if name == "measured.tokens" else self.row.get(name)


def attached_score(text):
    return sum(text.encode()) % 100


def original_of(text):
    """The only near copies are those that have a `!` more."""
    return text.removesuffix("!")


@dataclass
class World:
    corpus: dict
    recipe: dict
    lists: dict = field(default_factory=dict)  # by file name, the values
    built: dict = field(default_factory=dict)  # by mixture and split, the texts that it was given


def is_null(value):
    return value is None or value == "" or (isinstance(value, float) and math.isnan(value))


def is_listed(value, listed, match):
    if match == "domain":
        host = urlsplit(value).hostname
        return any(host == domain or host.endswith(f".{domain}") for domain in listed)
    if match == "prefix":
        return any(value.startswith(start) for start in listed)
    return value in listed


def meets(world, value, condition):
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if isinstance(condition, list):
        return any(meets(world, value, alternative) for alternative in condition)
    if not isinstance(condition, dict):
        return condition is None if is_null(value) else value == condition
    if is_null(value):
        return False
    if "file" in condition:
        return is_listed(value, world.lists[condition["file"]], condition.get("match"))
    return condition.get("min", -math.inf) <= value < condition.get("below", math.inf)


def alternatives(condition):
    return condition if isinstance(condition, list) else [condition]


def best_share(documents, name, share):
    """Return the fewest documents with the highest values that hold that share of the tokens."""
    wanted = Fraction(str(share)) * sum(document.tokens for document in documents)
    scored = [document for document in documents if not is_null(document.row.get(name))]
    for least in sorted({document.row[name] for document in scored}, reverse=True):
        best = [document for document in scored if document.row[name] >= least]
        if sum(document.tokens for document in best) >= wanted:
            return best
    return scored


def passing(world, documents, settings, pool=()):
    """Return the documents that the bounds and conditions of `settings` let through."""
    low, high = settings.get("min_tokens", 0), settings.get("max_tokens", math.inf)
    kept = [document for document in documents if low <= document.tokens <= high]
    for name, condition in settings.get("drop", {}).items():
        kept = [d for d in kept if not meets(world, d.value(name), condition)]
    for name, condition in settings.get("keep", {}).items():
        if isinstance(condition, dict) and "top" in condition:
            best = best_share(pool, name, condition["top"])
            kept = [document for document in kept if document in best]
        else:
            kept = [d for d in kept if meets(world, d.value(name), condition)]
    return kept


def documents_of(world, source, is_trained=True):
    """Return a source's documents by file and row. A benchmark or an exclusion has every file."""
    files = world.corpus[source]
    stems = {name: name.partition(".")[0] for name in files}
    if is_trained and "train" in stems.values():
        files = {name: rows for name, rows in files.items() if stems[name] != HELD_OUT_FILE}
    documents = [
        Document(source, name, number, row)
        for name in sorted(files)
        for number, row in enumerate(files[name])
    ]
    return passing(world, documents, world.recipe["sources"][source])


def documents_in(world, sources):
    return [document for source in sources for document in documents_of(world, source)]


def excluded_texts(world, mixture):
    texts = set()
    for entry in mixture.get("exclude", []):
        name, _, split = entry.partition("/")
        if split:
            texts.update(world.built[name][split])
        else:
            texts.update(document.text for document in documents_of(world, name, False))
    return texts


def is_contaminated(world, mixture, document):
    return any(
        item.text in document.text
        for benchmark in mixture.get("decontaminate", [])
        for item in documents_of(world, benchmark, False)
    )


def earlier_stages(world, name):
    """Return the names of the mixtures that this one continues from, the last first."""
    before = world.recipe["mixtures"][name].get("after")
    return [before, *earlier_stages(world, before)] if before else []


def lender_of(mixture):
    """Return the name of the mixture whose validation this one has, or None."""
    holdout = mixture.get("holdout")
    return holdout if isinstance(holdout, str) else mixture.get("after")


def settings_of(world, name):
    """Return a mixture's settings, with what it inherits and does not lift."""
    own = world.recipe["mixtures"][name]
    if "after" not in own:
        return own
    earlier = {
        setting: value
        for setting, value in settings_of(world, own["after"]).items()
        if setting not in own.get("lift", [])
    }
    drop = {name: alternatives(rule) for name, rule in earlier.get("drop", {}).items()}
    for field_name, rule in own.get("drop", {}).items():
        drop[field_name] = drop.get(field_name, []) + alternatives(rule)
    return own | {
        "drop": drop,
        "keep": earlier.get("keep", {}) | own.get("keep", {}),
        "exclude": earlier.get("exclude", []) + own.get("exclude", []),
        "decontaminate": earlier.get("decontaminate", []) + own.get("decontaminate", []),
        "dedup": max(earlier.get("dedup"), own.get("dedup"), key=[None, True, "near"].index),
    }


def known_documents(world, name):
    """Return those of its own sources, and of every mixture whose validation it has."""
    mixture = world.recipe["mixtures"][name]
    sources = {source: None for b in mixture["buckets"].values() for source in b["sources"]}
    lender = lender_of(mixture)
    return documents_in(world, sources) + (known_documents(world, lender) if lender else [])


def dropped_texts(world, name, lists_only):
    """Return the texts of which any known copy meets the mixture's `drop`, or only its lists."""
    return {
        document.text
        for field_name, rule in settings_of(world, name).get("drop", {}).items()
        for part in alternatives(rule)
        if not lists_only or (isinstance(part, dict) and "file" in part)
        for document in known_documents(world, name)
        if meets(world, document.value(field_name), part)
    }


def borrowed_validation(world, name):
    """Return the lender's validation, less what is banned. A shared one loses only takedowns."""
    mixture, is_shared = settings_of(world, name), "after" not in world.recipe["mixtures"][name]
    banned = dropped_texts(world, name, lists_only=is_shared)
    banned |= excluded_texts(
        world, {"exclude": [e for e in mixture.get("exclude", []) if "/" not in e]}
    )
    if not is_shared:
        pooled = {source for b in mixture["buckets"].values() for source in b["sources"]}
        documents = documents_in(world, pooled)
        banned |= {d.text for d in documents if is_contaminated(world, mixture, d)}
    held = world.built[lender_of(mixture)].get("validation", [])
    return [text for text in held if text not in banned]


def pools_of(world, name):
    """Return each bucket's documents after every filter, with the validation still among them."""
    mixture = settings_of(world, name)
    buckets = mixture["buckets"]
    everything = documents_in(world, {s: None for b in buckets.values() for s in b["sources"]})
    waiting = [d for d in everything if not is_contaminated(world, mixture, d)]
    waiting = passing(world, waiting, mixture, everything)
    banned = excluded_texts(world, mixture) | dropped_texts(world, name, lists_only=True)
    seen, pools = set(), {}
    for label, bucket in buckets.items():
        pooled = [d for d in everything if d.source in bucket["sources"]]
        taken = passing(world, [d for d in waiting if d in pooled], bucket, pooled)
        waiting = [document for document in waiting if document not in taken]
        pools[label] = []
        for document in taken:
            if document.text not in banned and not (mixture.get("dedup") and document.text in seen):
                pools[label].append(document)
                seen.add(document.text)
    return without_near_copies(world, name, pools) if mixture.get("dedup") == "near" else pools


def without_near_copies(world, name, pools):
    """Keep what was read or held out before. Of any other near copies, keep the first."""
    settled = {*read_before(world, name), *held_out_before(world, name)}
    seen, kept = {*map(original_of, settled)}, {}
    for label, pool in pools.items():
        kept[label] = []
        for document in pool:
            if document.text in settled or original_of(document.text) not in seen:
                kept[label].append(document)
                seen.add(original_of(document.text))
    return kept


def held_out_before(world, name):
    """Return the texts of the validation that it takes over, and of those of earlier stages."""
    lenders = {lender_of(world.recipe["mixtures"][name]), *earlier_stages(world, name)} - {None}
    return {text for lender in lenders for text in world.built[lender].get("validation", [])}


def read_before(world, name):
    """Return how often the stages before this one read each text."""
    stages = earlier_stages(world, name)
    return Counter(text for stage in stages for text in world.built[stage]["train"])


def may_be_refused(world, name):
    """Say whether a bucket may be too small for what the mixture asks of it."""
    mixture = world.recipe["mixtures"][name]
    lender = lender_of(mixture)
    gone = held_out_before(world, name)
    holdout = 0 if lender else mixture.get("holdout", 0)
    read = read_before(world, name)
    for label, pool in pools_of(world, name).items():
        bucket = mixture["buckets"][label]
        passes = bucket.get("passes") or bucket["max_passes"]
        left = {d.text for d in pool if d.text not in gone and read[d.text] < passes}
        if len(left) <= holdout + mixture.get("size", 0):
            return True
    return False


def faults_of(world, name):
    """Return what is wrong with the splits that `world.built` has for a mixture, in words."""
    mixture, splits = world.recipe["mixtures"][name], world.built[name]
    pools = pools_of(world, name)
    train, validation = Counter(splits["train"]), splits.get("validation", [])
    faults = [f"{text!r} is in both splits" for text in validation if text in train]

    if lender := lender_of(mixture):
        if validation != borrowed_validation(world, name):
            faults.append(f"its validation is not that of {lender}")
    else:
        allowed = {document.text for pool in pools.values() for document in pool}
        faults += [f"{text!r} is in validation" for text in validation if text not in allowed]
        if len(validation) != mixture.get("holdout", 0):
            faults.append(f"validation has {len(validation)} documents")

    held = held_out_before(world, name) if lender else validation
    offered, copies = Counter(), Counter()
    for label, pool in pools.items():
        bucket = mixture["buckets"][label]
        for document in pool:
            if document.text not in held and bucket.get("weight") != 0:
                offered[document.text] += bucket.get("passes") or bucket["max_passes"]
                copies[document.text] += 1
    read = read_before(world, name)
    takes_all = "size" not in mixture
    for text in offered | train:
        least = most = max(0, offered[text] - read[text])
        if read[text] and copies[text] > 1:  # which copy was read decides how many are left
            most = offered[text] - 1
        if train[text] > most or (takes_all and train[text] < least):
            faults.append(f"{text!r} is trained {train[text]} times, and not {least} to {most}")
    if not takes_all and train.total() != mixture["size"]:
        faults.append(f"train has {train.total()} documents")
    return faults
