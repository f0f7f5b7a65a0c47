"""The `axolotl` export holds our batches, and axolotl's own loader and collator keep them."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tokassets.exports.formats.axolotl import Axolotl
from tokassets_tests.kit import chat, texts


def build(project, is_chat=True, **packing):
    """The export's folder, and the rows that it should have in its two epochs."""
    rows = [chat(text, text[::-1]) if is_chat else text for text in texts(1, 30, 5, 30)]
    project.write_rows("a.jsonl", rows)
    project.write_recipe(
        sources={"a": {"path": "a.jsonl"} | ({"chat": "messages"} if is_chat else {})},
        mixtures={"all": {"sources": ["a"]}},
        packings={"blocks": {"from": "all", "seq_len": 192, "epochs": 2} | packing},
        exports={"sft": {"from": "blocks", "format": "axolotl"}},
        partitions=2,
    )
    project.build()
    due = []
    for block in (row for epoch in (0, 1) for row in project.rows("packed/blocks", epoch=epoch)):
        ids = block["input_ids"]
        positions = [n for length in block.get("seq_lengths", [len(ids)]) for n in range(length)]
        labels = zip(block.get("labels", ids), positions, strict=True)
        labels = [label if position else -100 for label, position in labels]
        due.append({"input_ids": ids, "labels": labels, "position_ids": positions})
    return project.path("axolotl/sft"), due


@pytest.mark.parametrize(("is_chat", "packing"), [(True, {"pad_multiple": 8}), (False, {})])
def test_positions_restart_and_no_label_crosses_documents(project, is_chat, packing):
    folder, due = build(project, is_chat, **packing)
    files = sorted(folder.glob("data/*"))
    assert [row for file in files for row in pq.read_table(file).to_pylist()] == due

    manifest = project.graph().stage("axolotl/sft").built()
    format, part = Axolotl(manifest.settings), manifest.details.parts[0]
    assert format.content_problem(part, files[:1]) is None
    rows = pq.read_table(files[0]).to_pylist()
    rows[0]["position_ids"][3] = 9
    pq.write_table(pa.Table.from_pylist(rows), wrong := project.folder / "wrong.parquet")
    assert "do not restart" in format.content_problem(part, [wrong])[1]
