import json
import shutil
import subprocess
import sys
from pathlib import Path

from tokassets.recipe.graph import Graph

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_small_study_loads():
    recipe = Graph(EXAMPLES / "tokenizer_swap_small.yaml").recipe
    assert recipe.evaluations["heldout"].models == [
        name for name in recipe.models if name != "smol"
    ]


def test_the_small_study_asks_about_functions_that_it_never_trains_on(tmp_path):
    script = shutil.copy(EXAMPLES / "tokenizer_swap_data.py", tmp_path)
    subprocess.run([sys.executable, script], check=True, capture_output=True)

    def rows(name):
        return [*map(json.loads, (tmp_path / f"data/{name}.jsonl").read_text().splitlines())]

    asked = {row["question"] for row in rows("questions")}
    assert len(asked) == 40 and len(rows("reference")) > 200
    assert asked.isdisjoint(f"What does {row['name']} do?" for row in rows("functions"))
