import pickle
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest

from tokassets import collate
from tokassets.base.errors import DataError, RecipeError
from tokassets.models import model as model_stage
from tokassets.models.model import ModelManifest, ModelOrigin, TrainingData, train_model
from tokassets.models.settings import Train
from tokassets.store.files import Store
from tokassets_tests.models.tiny import LoggedBlocks, make_model, save_model, stored

pytestmark = pytest.mark.slow

ARGS = {"num_train_epochs": 3, "learning_rate": 0.01, "save_steps": 2}


def training(store, folder, tokenizer, *, kind="llama", data_tokenizer=None, processes=1, **args):
    """A call that trains on `LoggedBlocks`, two blocks a step."""
    parent = stored(store, "parent", save_model(folder / "parent", kind, tokenizer))
    (data_tokenizer or tokenizer).save_pretrained(folder / "frozen/pretrained")
    frozen = stored(store, "frozen", folder / "frozen")
    args = ARGS | {"per_device_train_batch_size": 2 // processes} | args
    return partial(
        train_model,
        store,
        ModelManifest(fingerprint="trained", settings=ModelOrigin(parent=parent, tokenizer=frozen)),
        Train(data="blocks", processes=processes, args=args),
        print,
        stops=list,
        damaged=(),
        data=TrainingData(partial(LoggedBlocks, folder), ["validation"], 12, True, 19),
    )


@pytest.fixture
def in_process(monkeypatch):
    monkeypatch.setattr(model_stage, "run_in_child", lambda task, *_: task())


def test_a_batch_by_hand():
    ids = np.array([5, 6, 7, 8, 9])
    chat = {"input_ids": ids, "labels": np.array([-100, 6, 7, -100, 9]), "seq_lengths": [2, 3]}
    batch = collate([chat, {"input_ids": ids[:3]}])
    assert batch.pop("use_cache") is False
    assert {k: v.tolist() for k, v in batch.items()} == {
        "input_ids": [[5, 6, 7, 8, 9], [5, 6, 7, 0, 0]],
        "position_ids": [[0, 1, 0, 1, 2], [0, 1, 2, 0, 1]],
        "labels": [[-100, 6, -100, -100, 9], [-100, 6, 7, -100, -100]],
    }


@pytest.mark.parametrize(
    ("pair", "prompt_label"),
    [
        ({"prompt_ids": [5, 6], "chosen_ids": [7, 8], "rejected_ids": [9]}, -100),
        ({"chosen_ids": [5, 6, 7, 8], "rejected_ids": [5, 6, 9]}, 6),
        (
            {"chosen_input_ids": [5, 6, 7, 8], "chosen_labels": [-100, -100, 7, 8]}
            | {"rejected_input_ids": [5, 6, 9], "rejected_labels": [-100, -100, 9]},
            -100,
        ),
    ],
)
def test_a_batch_of_pairs_has_the_chosen_and_then_the_rejected(pair, prompt_label):
    batch = collate([pair, pair])
    assert batch["input_ids"].tolist() == 2 * [[5, 6, 7, 8]] + 2 * [[5, 6, 9, 0]]
    assert batch["labels"][1:3, 1:].tolist() == [[prompt_label, 7, 8], [prompt_label, 9, -100]]
    with pytest.raises(ValueError, match="A row with text has no ids"):
        collate([{"text": "a"}])


def test_every_validation_split_has_its_own_curve(tmp_path, old_tokenizer, in_process):
    train = training(Store(str(tmp_path / "store")), tmp_path, old_tokenizer, max_steps=2)
    splits = ["validation_web", "validation_code"]
    report = train(data=replace(train.keywords["data"], validation_splits=splits)).details
    web, code = (report.model_extra[f"{split}_loss"] for split in splits)
    assert [step for step, _ in web] == [step for step, _ in code] == [0, 2]
    assert web != code


@pytest.mark.parametrize("kind", ["gpt2", "llama", "qwen3"])
def test_in_trainer_a_packed_document_cannot_affect_another(
    tmp_path, old_tokenizer, monkeypatch, in_process, kind
):
    import torch

    from tokassets.models import train

    calls = []
    model = make_model(kind, old_tokenizer)
    model.register_forward_hook(
        lambda _, __, inputs, output: calls.append((inputs["input_ids"], output.logits)),
        with_kwargs=True,
    )
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0
    monkeypatch.setattr(train, "load_model", lambda _: model)
    store = Store(str(tmp_path / "store"))
    training(store, tmp_path, old_tokenizer, kind=kind, max_steps=1, learning_rate=0.0)()

    alone = make_model(kind, old_tokenizer)
    batches = [(ids, logits) for ids, logits in calls if ids.shape[1] == 12]
    assert any(logits.requires_grad for _, logits in batches)  # the training step is among them
    for ids, logits in batches:
        torch.testing.assert_close(logits[:, 5:], alone(ids[:, 5:]).logits, atol=1e-4, rtol=0)
        assert not torch.allclose(logits[:, 5:], alone(ids).logits[:, 5:], atol=1e-2)


def test_mistakes_are_refused(tmp_path, old_tokenizer, new_tokenizer, in_process):
    prepare = partial(training, Store(str(tmp_path / "store")), tmp_path, old_tokenizer)
    with pytest.raises(RecipeError, match="tokenizer is not the one that 'blocks' was made with"):
        prepare(data_tokenizer=new_tokenizer)()
    with pytest.raises(RecipeError, match="Did you mean `learning_rate`"):
        prepare(learning_rat=1)()
    with pytest.raises(RecipeError, match="transformers refuses the training `args`"):
        prepare(lr_scheduler_type="wavy")()
    with pytest.raises(RecipeError, match="`learning_rate` is 'fast'"):
        prepare(learning_rate="fast")()
    with pytest.raises(RecipeError, match="bloom model lets the documents of a block see"):
        prepare(kind="bloom")()
    train = prepare(eval_strategy="epoch")
    with pytest.raises(RecipeError, match="the model reads at most 64"):
        train(data=replace(train.keywords["data"], seq_len=65))
    with pytest.raises(DataError, match="id 280, and the model has only 280 embeddings"):
        train(data=replace(train.keywords["data"], max_id=280))
    with pytest.raises(RecipeError, match="no validation split"):
        train(data=replace(train.keywords["data"], validation_splits=[]))
    with pytest.raises(DataError, match="diverged"):
        prepare(learning_rate=1e30, max_steps=4)()


def test_a_remote_store_resumes_to_the_same_weights(
    tmp_path, old_tokenizer, monkeypatch, in_process
):
    from tokassets.models import train

    def crash(message):
        if message.startswith("step 7 "):
            raise KeyboardInterrupt

    straight = training(Store(str(tmp_path / "store")), tmp_path, old_tokenizer, kind="gpt2")()
    remote = Store(f"memory://{tmp_path.name}")
    run = training(remote, tmp_path, old_tokenizer, kind="gpt2")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(train, "announce", crash)
        run()
    assert {name.split("/")[1] for name in remote.sizes("checkpoints")} == {
        "checkpoint-4",
        "checkpoint-6",
    }
    remote.write("checkpoints/trained/checkpoint-8/model.safetensors", b"half")
    (tmp_path / "read-0").unlink()
    resumed = run()
    assert reads(tmp_path, 0)[0] == (1, 4)
    assert resumed.files["model.safetensors"] == straight.files["model.safetensors"]
    assert resumed.details == straight.details
    (first, before), (last, after) = resumed.details.validation_loss
    assert (first, last) == (0, 12) and after < before
    assert remote.sizes("checkpoints") == {}


def reads(folder, rank):
    """The epoch and index of each block trained on."""
    lines = (folder / f"read-{rank}").read_text().splitlines()
    return [tuple(map(int, line.split())) for line in lines]


def wait_until(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.1)
    raise AssertionError("gave up waiting")


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_two_processes_see_new_epochs_also_after_a_kill(tmp_path, old_tokenizer):
    run = training(
        Store(str(tmp_path / "store")), tmp_path, old_tokenizer, processes=2, save_steps=1
    )
    (tmp_path / "call").write_bytes(pickle.dumps(run))
    (tmp_path / "stall").touch()
    script = f"import pickle; pickle.load(open({str(tmp_path / 'call')!r}, 'rb'))()"
    build = subprocess.Popen([sys.executable, "-c", script], cwd=Path(__file__).parents[2])
    try:
        wait_until(lambda: build.poll() is not None or len([*tmp_path.glob("stalled-*")]) == 2)
        children = psutil.Process(build.pid).children(recursive=True)
        listening = {
            connection.laddr.ip
            for child in children
            for connection in child.net_connections()
            if connection.status == psutil.CONN_LISTEN
        }
    finally:
        build.kill()
        build.wait()
    assert len(children) >= 2 and listening == {"127.0.0.1"}
    wait_until(lambda: all(map(is_gone, children)))

    def blocks(rank):
        return [(epoch, index) for epoch in range(3) for index in range(rank, 8, 2)]

    for rank in (0, 1):
        assert reads(tmp_path, rank) == blocks(rank)[:7]
        (tmp_path / f"read-{rank}").unlink()
    (tmp_path / "stall").unlink()
    trained = run()
    # The loader reads one batch ahead, so the stall came after step 6.
    for rank in (0, 1):
        assert reads(tmp_path, rank) == blocks(rank)[6:]
    assert [step for step, _ in trained.details.loss] == [*range(1, 13)]
    assert not (tmp_path / "store/checkpoints/trained").exists()
