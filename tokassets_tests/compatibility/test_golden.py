"""`golden.json` is what the release of store format 3 built from `every_feature.py`.

Change a value in it only when a fault is mended, and then say so in CHANGELOG.md.
"""

import json
from pathlib import Path

import pytest

from tokassets_tests.compatibility.every_feature import digests_of, fill


@pytest.mark.slow
def test_every_feature_gives_the_released_tokens(project):
    fill(project)
    project.build()
    assert digests_of(project) == json.loads(Path(__file__).with_name("golden.json").read_text())
