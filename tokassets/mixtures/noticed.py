"""What filters notice while they judge documents in many tasks, for their findings."""

from dataclasses import dataclass, field

from tokassets.mixtures.examples import Example

BESIDE_A_BOUND = 3  # documents on each side


@dataclass
class Noticed:
    """By name, how many documents showed something, and where the first of them is."""

    counts: dict[str, int] = field(default_factory=dict)
    examples: dict[str, str] = field(default_factory=dict)
    # By a condition, its bound and whether they match: the nearest documents, nearest first.
    nearest: dict[tuple[str, float, bool], list[Example]] = field(default_factory=dict)

    def add_nearest(self, side: tuple[str, float, bool], examples: list[Example]) -> None:
        known = dict.fromkeys((*self.nearest.get(side, ()), *examples))
        self.nearest[side] = sorted(known, key=lambda one: abs((one.number or 0) - side[1]))[
            :BESIDE_A_BOUND
        ]

    def add(self, name: str, count: int = 1, example: str = "") -> None:
        self.counts[name] = self.counts.get(name, 0) + count
        self.examples.setdefault(name, example)

    def update(self, other: "Noticed") -> None:
        for name, count in other.counts.items():
            self.add(name, count, other.examples[name])
        for side, examples in other.nearest.items():
            self.add_nearest(side, examples)

    def __contains__(self, name: str) -> bool:
        return name in self.counts
