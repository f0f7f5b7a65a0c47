import pytest

from tokassets.compute.pool import InlinePool
from tokassets.recipe.graph import Graph


@pytest.fixture(autouse=True)
def _commands_in_this_process(monkeypatch):
    """Unless a test asks for workers."""
    real = Graph.open_pool
    monkeypatch.setattr(Graph, "open_pool", lambda g, n=None: real(g, n) if n else InlinePool())
