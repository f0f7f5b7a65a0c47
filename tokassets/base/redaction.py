"""Secrets that must not leave: the credentials in a URL, and values from the environment.

Text is cleared of them once at each exit: in an error, on the terminal, in Dagster, in a manifest
and on a page.
"""

import re
from dataclasses import dataclass, field
from typing import Any

_USER_INFO = re.compile(r"(?<!\w)(\w*://)([^/\s'\"]+@)")
_CONTAINER = re.compile(r"(abfss?|az|wasbs?)://[$a-z0-9-]+@")  # Azure puts it where a user goes
_QUERY = re.compile(r"(://[^\s?'\"]+)\?[^\s'\"=/]+=[^\s'\"]*")
_SHORTEST_SECRET = 6  # shorter values, such as a seed, would match ordinary text


def without_credentials(text: str) -> str:
    """Return `text` with the user, password and query of every URL removed."""
    text = _USER_INFO.sub(lambda url: url[0] if _CONTAINER.fullmatch(url[0]) else url[1], text)
    return _QUERY.sub(r"\1", text)


@dataclass
class Redactor:
    """Puts `${VAR}` back for each value that the recipe took from the environment."""

    variables: dict[str, str] = field(default_factory=dict)

    def __call__(self, text: str) -> str:
        for name, value in sorted(self.variables.items(), key=lambda item: -len(item[1])):
            if len(value) >= _SHORTEST_SECRET:
                text = text.replace(value, f"${{{name}}}")
        return without_credentials(text)

    def restore(self, text: str) -> str:
        return re.sub(r"\$\{(\w+)\}", lambda match: self.variables.get(match[1], match[0]), text)

    def deeply(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self.deeply(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.deeply(item) for item in value]
        return self(value) if isinstance(value, str) else value
