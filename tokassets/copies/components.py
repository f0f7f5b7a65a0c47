"""Which texts are linked by a chain of near pairs, for any number of pairs.

Each round gives every task the links that touch its texts. It replaces them by a link from each
text to the least one that it reaches. Once no link changes, each cluster is a star.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from tokassets.base.arrays import Integers, Records
from tokassets.base.randomness import random_keys
from tokassets.compute.pool import Pool
from tokassets.compute.shuffle import Dealer, Group, range_of, shuffle
from tokassets.copies.pairs import TEXT_PAIR
from tokassets.reading.spans import joined
from tokassets.store.files import Store
from tokassets.store.scratch import Slice, read_records

_LINK = np.dtype([("text", "<u8"), ("lesser", "<u8")])
CLUSTERED_PAIR = np.dtype([("cluster", "<u8"), ("pair", TEXT_PAIR)])


def least_linked(count: int, ones: Integers, others: Integers) -> Integers:
    """Return, for each of `count` nodes, the least node that those links lead to."""
    labels = np.arange(count)
    while (is_open := labels[ones] != labels[others]).any():
        ones, others = labels[ones[is_open]], labels[others[is_open]]
        np.minimum.at(labels, np.maximum(ones, others), np.minimum(ones, others))
        while ((shorter := labels[labels]) != labels).any():
            labels = shorter
    return labels


@dataclass(frozen=True)
class _Division:
    """Gives each task some consecutive files of pairs, and the texts that are second in them."""

    store: Store
    files: int
    tasks: int

    def task_of(self, hashes: NDArray[np.uint64]) -> Integers:
        return range_of(hashes, self.files).astype(np.int64) * self.tasks // self.files

    def deal(self, dealer: Dealer, links: Records) -> None:
        ends = self.task_of(links["text"]), self.task_of(links["lesser"])
        is_apart = ends[0] != ends[1]
        dealer.deal(joined([links, links[is_apart]], _LINK), np.append(ends[0], ends[1][is_apart]))


def _deal_links(division: _Division, dealer: Dealer, files: list[Slice]) -> bool:
    pairs = read_records(division.store, files, TEXT_PAIR)
    links = np.empty(len(pairs), _LINK)
    links["text"], links["lesser"] = pairs["b"]["hash"], pairs["a"]["hash"]
    division.deal(dealer, links)
    return True


def _shorten(division: _Division, dealer: Dealer, group: Group) -> bool:
    """Deal the next round's links, and say whether they differ from these."""
    links = group.read()
    hashes, nodes = np.unique(np.append(links["text"], links["lesser"]), return_inverse=True)
    texts, lessers = nodes[: len(links)], nodes[len(links) :]
    labels = least_linked(len(hashes), texts, lessers)
    moved = np.flatnonzero(labels != np.arange(len(labels)))
    stars = np.empty(len(moved), _LINK)
    stars["text"], stars["lesser"] = hashes[moved], hashes[labels[moved]]
    division.deal(dealer, stars)
    return bool((labels[texts] != lessers).any())


def _deal_clusters(
    division: _Division, count: int, dealer: Dealer, task: tuple[list[Slice], Group]
) -> None:
    files, group = task
    pairs, stars = read_records(division.store, files, TEXT_PAIR), group.read()
    stars = stars.take(np.argsort(stars["text"]))
    clustered = np.empty(len(pairs), CLUSTERED_PAIR)
    clustered["pair"] = pairs
    clustered["cluster"] = stars["lesser"][stars["text"].searchsorted(pairs["b"]["hash"])]
    dealer.deal(clustered, range_of(random_keys(0, clustered["cluster"]), count))


def whole_clusters(
    pool: Pool, store: Store, scratch: str, files: Sequence[Slice], chunk: int, count: int
) -> list[Group]:
    """Return `count` groups of `CLUSTERED_PAIR`, each with all the pairs of some clusters.

    `files` have the pairs, by ranges of their second texts. A task links about `chunk` of them.
    """
    tasks = min(len(files), 1 + sum(stop for *_, stop in files) // chunk)
    division = _Division(store, len(files), tasks)
    by_task: list[list[Slice]] = [[] for _ in range(tasks)]
    for number, file in enumerate(files):
        by_task[number * tasks // len(files)].append(file)
    links = shuffle(pool, store, f"{scratch}/links", _LINK, partial(_deal_links, division), by_task)
    for round in itertools.count():
        folder, shorten = f"{scratch}/stars-{round}", partial(_shorten, division)
        links = shuffle(pool, store, folder, _LINK, shorten, links.groups(tasks))
        if tasks == 1 or not any(links.results):
            break
    deal, sides = (
        partial(_deal_clusters, division, count),
        zip(by_task, links.groups(tasks), strict=True),
    )
    return shuffle(pool, store, f"{scratch}/clusters", CLUSTERED_PAIR, deal, [*sides]).groups(count)
