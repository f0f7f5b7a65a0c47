"""`tokassets ui`. As a program, it serves reports, and reloads the UI when the recipe changes."""

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import NoReturn

from tokassets.assets.home import REPORTS_VARIABLE, dagster_home
from tokassets.base.errors import TokassetsError
from tokassets.commands.report_server import serve_reports
from tokassets.recipe.graph import Graph
from tokassets.recipe.recipe_file import RECIPE_VARIABLE

_HOST = "127.0.0.1"
_RELOAD = json.dumps({"query": "mutation { reloadWorkspace { __typename } }"})


def serve(recipe: Path, port: int) -> NoReturn:
    """Become `dagster dev`, so that signals reach it directly."""
    home = dagster_home(recipe)
    print(f"The Dagster UI will be at http://{_HOST}:{port}; Ctrl-C stops it.", file=sys.stderr)
    listener = socket.create_server((_HOST, 0))
    reports = f"http://{_HOST}:{listener.getsockname()[1]}/{secrets.token_hex(8)}"
    environment = os.environ | {
        "DAGSTER_HOME": str(home),
        RECIPE_VARIABLE: str(recipe),
        REPORTS_VARIABLE: reports,
    }
    command = [sys.executable, "-W", "ignore:Function `dev_command`", "-m", "dagster", "dev"]
    command += ["-m", "tokassets.definitions", "--host", _HOST, "--port", str(port)]
    command += ["--log-level", "warning"]
    watcher = [sys.executable, "-m", __name__, str(recipe), str(port), str(os.getpid())]
    # Ctrl-C does not reach it. It ends with this process.
    subprocess.Popen(watcher, stdin=listener.fileno(), env=environment, start_new_session=True)
    # A background job ignores SIGINT, and Dagster would then ignore SIGTERM too.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.execve(sys.executable, command, environment)


def _watch(recipe: Path, port: int, parent: int) -> None:
    """Reload the definitions whenever the recipe changes.

    A broken recipe is not loaded, so that the UI stays up and its checks say what is wrong. The
    user may load it all the same, so whatever follows is loaded, even what was there before.
    """
    loaded: bytes | None = recipe.read_bytes()
    while os.getppid() == parent:
        time.sleep(1)
        with suppress(OSError, HTTPException, TokassetsError):
            if (content := recipe.read_bytes()) != loaded:
                loaded = None
                Graph(recipe)
                connection = HTTPConnection(_HOST, port, timeout=300)
                connection.request(
                    "POST", "/graphql", _RELOAD, {"Content-Type": "application/json"}
                )
                connection.getresponse().read()
                connection.close()
                loaded = content


if __name__ == "__main__":
    serve_reports(socket.socket(fileno=0), Path(sys.argv[1]), os.environ[REPORTS_VARIABLE])
    _watch(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
