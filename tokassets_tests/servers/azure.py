"""Azurite, Microsoft's emulator of Azure's blob storage, on loopback."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

ACCOUNT = "devstoreaccount1"
# The key that Azurite publishes for its one account.
KEY = "Eby8vdM02xNOcqFlqUwJPLlmEtlCDXJ1OUzFT50uSRZ6IFsuFq2UVErCz4I6tq/K1SZFPTOtr/KBHBeksoGMGw=="
_OPTIONS = (
    "--blobHost 127.0.0.1 --blobPort 0 --disableTelemetry --inMemoryPersistence --silent "
    "--skipApiVersionCheck"
)


def _program() -> str:
    folders = [f"{sys.prefix}/azurite/node_modules/.bin", *os.get_exec_path()]
    program = shutil.which("azurite-blob", path=os.pathsep.join(folders))
    assert program, "Azurite is missing. Run `make .venv/installed-azurite`."
    return program


def forget_clients() -> None:
    """fsspec keeps a client, and with it the connection string that it was made for."""
    from adlfs import AzureBlobFileSystem

    from tokassets.store.files import _filesystem

    AzureBlobFileSystem.clear_instance_cache()
    _filesystem.cache_clear()


@contextmanager
def serve_azure(*containers: str) -> Iterator[None]:
    """A server with these empty containers. The environment points every client at it."""
    from azure.storage.blob import BlobServiceClient

    command = [_program(), *_OPTIONS.split()]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as server,
    ):
        try:
            said = (re.search(r"listens on (http://127\.0\.0\.1:\d+)", s) for s in server.stdout)
            endpoint = next(filter(None, said))[1]
            connection = (
                f"DefaultEndpointsProtocol=http;AccountName={ACCOUNT};AccountKey={KEY};"
                f"BlobEndpoint={endpoint}/{ACCOUNT};"
            )
            env = {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
            with mock.patch.dict(os.environ, env, AZURE_STORAGE_CONNECTION_STRING=connection):
                for name in containers:
                    BlobServiceClient.from_connection_string(connection).create_container(name)
                forget_clients()
                yield
        finally:
            server.kill()
            forget_clients()
