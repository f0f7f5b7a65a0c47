"""Published tokenizers, each frozen once, and small ones made on the spot."""

from functools import cache

import pytest
from huggingface_hub import constants
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers, trainers

from tokassets.compute.pool import InlinePool
from tokassets.store.files import Store
from tokassets.tokenizers import stage
from tokassets.tokenizers.freezing import published
from tokassets.tokenizers.frozen import Frozen, Tokenizer

CONTROLS = [
    *["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>"],
    *["<|start_header_id|>", "<|end_header_id|>", "<｜end▁of▁sentence｜>"],
]


class InProcess(InlinePool):
    """Stands in for the one-off process, which would import transformers for every test."""

    def __init__(self, workers):
        pass

    def start(self, task, items):
        return super().start(published.load, items)


@pytest.fixture(autouse=True)
def _no_hub_telemetry(monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)


@pytest.fixture(scope="session")
def freeze_here(tmp_path_factory):
    """Freezes in the test's own process, into a store that the tests share."""
    folder = tmp_path_factory.mktemp("frozen")
    store = Store(str(folder / "store"))

    def freeze(path, **settings):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(stage, "LocalPool", InProcess)
            named = Tokenizer(path=str(path), **settings)
            return stage.freeze(stage.request_for(named, folder), store)[0]

    return store, freeze


@pytest.fixture(scope="session")
def frozen_of(freeze_here):
    store, freeze = freeze_here
    return lambda path, **settings: Frozen.of(store, freeze(path, **settings))


@cache
def _tiny_json():
    backend = Backend(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=CONTROLS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    text = "the cat sat on the mat, it's 123 aaaaaaaa\n\n    user assistant system think"
    backend.train_from_iterator([text], trainer)
    return backend.to_str()


@pytest.fixture
def tiny_file(tmp_path):
    """A byte-level BPE in a bare `tokenizer.json`, with a config that names BOS and EOS."""
    file = tmp_path / "tiny" / "tokenizer.json"
    file.parent.mkdir()
    file.write_text(_tiny_json(), "utf-8")
    config = '{"bos_token": "<s>", "eos_token": {"content": "</s>", "__type": "AddedToken"}}'
    file.with_name("tokenizer_config.json").write_text(config)
    return file


@pytest.fixture
def with_template(tiny_file, frozen_of):
    def freeze(template, path=tiny_file, **settings):
        file = tiny_file.with_name("chat.jinja")
        file.write_text(template, "utf-8")
        return frozen_of(path, chat_template=str(file), **settings)

    return freeze
