"""The real consumers run the very lines that the docs give."""

import re
import sys
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"
READERS = Path(sys.prefix) / "readers"


@pytest.fixture
def documented(tmp_path, monkeypatch):
    """Runs a Python block of PAGE or PAGE#HEADING with some names. Returns those it leaves."""
    monkeypatch.chdir(tmp_path)

    def run(page, block=0, **names):
        file, _, heading = page.partition("#")
        text = (DOCS / file).read_text("utf-8")
        text = text[text.index(f"# {heading}\n") :] if heading else text
        code = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
        exec(compile(code[block], page, "exec"), names)
        return names

    return run


@pytest.fixture
def readers(monkeypatch):
    """The folder of the packages in `readers.txt`, from which only this test can import."""
    assert READERS.is_dir(), f"{READERS} is missing. Run `make .venv/installed-readers`."
    monkeypatch.setenv("LITDATA_DISABLE_VERSION_CHECK", "1")
    monkeypatch.syspath_prepend(READERS)
    return READERS


@pytest.fixture
def datasets_cache(tmp_path, monkeypatch):
    """An empty cache, and no count of downloads sent anywhere."""
    from datasets import config

    monkeypatch.setattr(config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
