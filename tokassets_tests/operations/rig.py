"""What the tests of operations share: a recipe with every stage, and ways to watch processes."""

import ctypes
import hashlib
import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tokassets_tests.kit import chat, texts

DEADLINE = 400
ROOT = Path(__file__).parents[2]
EXPORTS = ("megatron/train", "huggingface/tuning", "jsonl/blocks")
PIECES = 6


def write_corpus(project):
    for number in range(PIECES - 1):
        project.write_rows(f"data/{number}.jsonl", texts(number, 20 + 15 * number, 5, 400))
    project.write_rows("chats/a.jsonl", [chat(text, text[::-1]) for text in texts(9, 30, 5, 60)])


def every_stage(root="."):
    """Text and chats, a holdout, two kinds of packing, and each format."""
    return {
        "sources": {
            "web": {"path": f"{root}/data/*.jsonl"},
            "talk": {"path": f"{root}/chats/*.jsonl", "chat": "messages"},
        },
        "mixtures": {
            "text": {"sources": ["web"], "holdout": 2000, "begin_document": "bos"},
            "both": {"sources": ["web", "talk"], "dedup": True},
        },
        "packings": {
            "fixed": {"from": "text", "seq_len": 64},
            "binned": {"from": "both", "seq_len": 256, "method": "whole", "pad_multiple": 8},
        },
        "exports": {
            "train": {"from": "text", "format": "megatron"},
            "tuning": {"from": "binned", "format": "huggingface"},
            "blocks": {"from": "fixed", "format": "jsonl"},
        },
    }


def data_of(project, key):
    """The digest of every file of tokens in the folder that `tokassets path` names."""
    from tokassets.store.files import Store

    folder = Store(str(project.path(key)))
    names = [n for n in folder.sizes("") if n.endswith((".bin", ".idx", ".parquet", ".gz"))]
    assert names
    return {name: hashlib.sha256(folder.read(name)).hexdigest() for name in names}


def exported(project):
    return {key: data_of(project, key) for key in EXPORTS}


def files_of(folder):
    return {str(f.relative_to(folder)) for f in folder.rglob("*") if f.is_file()}


def shards_of(project):
    """By name, the inode, which changes when a shard is written again."""
    return {f.name: f.stat().st_ino for f in project.folder.glob("store/shards/*/*.shard")}


def until(condition, what):
    deadline = time.monotonic() + DEADLINE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Waited in vain for {what}."
        time.sleep(0.1)
    return result


def fault(action, patterns, marks):
    """The environment in which local workers hang or die; see `faults/sitecustomize.py`."""
    marks.mkdir()
    settings = {"action": action, "patterns": patterns, "marks": str(marks)}
    return {"PYTHONPATH": str(Path(__file__).parent / "faults"), "FAULT": json.dumps(settings)}


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def started(*arguments, log, cwd=ROOT, env=None, through=()):
    """Python in a group of its own. Afterwards it and its descendants are killed."""
    with open(log, "w") as output:
        process = subprocess.Popen(
            [*through, sys.executable, *map(str, arguments)],
            cwd=cwd,
            env=os.environ | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        if process.poll() is None:
            for member in [*psutil.Process(process.pid).children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
        process.wait()


@contextmanager
def as_another_user(*forbidden):
    """File modes bind this process, which root's would not; `forbidden` cannot even be read."""
    modes = {path: path.stat().st_mode for path in forbidden}
    libc, header = ctypes.CDLL(None, use_errno=True), (ctypes.c_uint32 * 2)(0x20080522, 0)
    capabilities = (ctypes.c_uint32 * 6)()
    assert libc.capget(header, capabilities) == 0
    effective, capabilities[0] = capabilities[0], 0
    try:
        for path in forbidden:
            path.chmod(0)
        assert libc.capset(header, capabilities) == 0
        yield
    finally:
        capabilities[0] = effective
        libc.capset(header, capabilities)
        for path, mode in modes.items():
            path.chmod(mode)


def kill_builds(builds):
    words = [str(word) for project, key, n in builds for word in (project.folder, key, n)]
    command = [sys.executable, "-m", "tokassets_tests.operations.dying", *words]
    subprocess.run(command, cwd=ROOT, check=True, timeout=DEADLINE)
