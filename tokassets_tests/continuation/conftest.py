import pytest

from tokassets_tests.continuation.site import take_down, write_pages


@pytest.fixture
def site(project):
    """A hundred pages, of which the first ten are on the list `gone.txt`."""
    write_pages(project, "a", range(100))
    take_down(project, range(10))
    return project
