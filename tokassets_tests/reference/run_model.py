"""The reference model of a training run: what it may still read, given what it has read.

It imports nothing of the product. Each token of the corpus occurs in one text only, so a token
stands for its text, wherever it is cut or copied.
"""

from collections import Counter
from dataclasses import dataclass, field

MAX_PASSES = 2


@dataclass
class Run:
    read: Counter = field(default_factory=Counter)  # by token
    held_out: set = field(default_factory=set)
    banned_urls: set = field(default_factory=set)

    def faults_of_stage(self, train, validation, rows, listed):
        """Judge a stage as it is launched. `rows` are those that it was built from."""
        self.banned_urls |= set(listed)
        self.held_out |= set(validation)
        banned = {token for row in rows if row["url"] in self.banned_urls for token in row["ids"]}
        total = self.read + Counter(train)
        faults = [f"{token} is banned" for token in banned & {*train, *validation}]
        faults += [f"{token} is validation" for token in self.held_out & total.keys()]
        return faults + [
            f"{token} is read {n} times" for token, n in total.items() if n > MAX_PASSES
        ]
