"""How `find` and `overlaps` print a passage and a list of places."""

from rich.text import Text

from tokassets.base.printable import some, spelled
from tokassets.commands.terminal import console

MOST_SHOWN = 20
MOST_NUMBERS = 12


def print_passage(heading: str, before: str, text: str, after: str) -> None:
    """Print a passage on one line, so that no text can pass for a heading."""
    before, text, after = map(spelled, (before, text, after))
    out = console()
    out.print(Text(spelled(heading), "cyan"), soft_wrap=True)
    # Brackets carry the highlight where there is no colour.
    out.print(
        Text.assemble("  ", (before, "dim"), (f"⟦{text}⟧", "green"), (after, "dim")), soft_wrap=True
    )


def numbered(noun: str, numbers: list[int]) -> str:
    listed = some([*map(str, numbers)], MOST_NUMBERS)
    return f"{noun}{'s' if len(numbers) > 1 else ''} {listed}" if numbers else f"no {noun}"


def note_on_rest(count: int) -> str:
    return f" The first {MOST_SHOWN} are shown; --json gives all." if count > MOST_SHOWN else ""
