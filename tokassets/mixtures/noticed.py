"""What filters notice while they judge documents in many tasks, for their findings."""

from dataclasses import dataclass, field


@dataclass
class Noticed:
    """By name, how many documents showed something, and where the first of them is."""

    counts: dict[str, int] = field(default_factory=dict)
    examples: dict[str, str] = field(default_factory=dict)

    def add(self, name: str, count: int = 1, example: str = "") -> None:
        self.counts[name] = self.counts.get(name, 0) + count
        self.examples.setdefault(name, example)

    def update(self, other: "Noticed") -> None:
        for name, count in other.counts.items():
            self.add(name, count, other.examples[name])

    def __contains__(self, name: str) -> bool:
        return name in self.counts
