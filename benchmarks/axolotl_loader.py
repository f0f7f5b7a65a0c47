"""Check that, given the printed lines, axolotl's loader and collator give each epoch in order.

axolotl pins other versions of TRL and transformers than the tests do, so run this in an
environment that has it: `python -m benchmarks.axolotl_loader`.
"""

import os
import tempfile
from pathlib import Path

from ruamel.yaml import YAML

from tokassets_tests.kit import Project, write_byte_tokenizer
from tokassets_tests.oracles.test_axolotl import build


def check(project: Project) -> None:
    from axolotl.utils.collators import DataCollatorForSeq2Seq
    from axolotl.utils.data.sft import prepare_datasets
    from axolotl.utils.dict import DictDefault
    from transformers import AutoTokenizer

    _, due = build(project)
    config = YAML(typ="safe").load(project.usage("axolotl/sft"))
    config |= {"batch_size": 2, "val_set_size": 0, "context_parallel_size": 1}
    config |= {"tensor_parallel_size": 1, "dataset_prepared_path": str(project.folder / "prepared")}
    tokenizer = AutoTokenizer.from_pretrained(project.folder / "bytes")
    dataset, *_ = prepare_datasets(DictDefault(config), tokenizer)
    batch = DataCollatorForSeq2Seq(tokenizer)(list(dataset))
    assert set(batch) == set(due[0])
    assert len(batch["labels"]) == len(due)
    for place, row in enumerate(due):
        length = len(row["input_ids"])
        assert {name: batch[name][place, :length].tolist() for name in batch} == row
        assert set(batch["labels"][place, length:].tolist()) <= {-100}

    print(f"axolotl read all {len(due):,} blocks as they were written.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        os.environ.update(AXOLOTL_DO_NOT_TRACK="1", HF_DATASETS_CACHE=f"{name}/datasets")
        write_byte_tokenizer(Path(name, "bytes"))
        check(Project(Path(name)))
