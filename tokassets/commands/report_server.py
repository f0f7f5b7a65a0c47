"""Serves the reports that the UI's pages link to. Each is made when it is asked for."""

import socket
import subprocess
import sys
import tempfile
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread
from typing import Any
from urllib.parse import urlsplit


def serve_reports(listener: socket.socket, recipe: Path, address: str) -> None:
    """Answer ADDRESS/KEY in a thread. Only those who see the UI know the address's path."""
    prefix = f"{urlsplit(address).path}/"

    class Handler(BaseHTTPRequestHandler):
        timeout = 2  # a browser opens connections that it never uses

        def do_GET(self) -> None:
            if not self.path.startswith(prefix):
                self.send_error(HTTPStatus.NOT_FOUND)
                return
            status, kind, content = _report(recipe, self.path.removeprefix(prefix))
            self.send_response(status)
            self.send_header("Content-Type", f"{kind}; charset=utf-8")
            self.send_header("X-Content-Type-Options", "nosniff")
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, format: str, *args: Any) -> None:
            """Leave the terminal to Dagster."""

    server = HTTPServer(listener.getsockname(), Handler, bind_and_activate=False)
    server.socket.close()
    server.socket = listener
    Thread(target=server.serve_forever, daemon=True).start()


def _report(recipe: Path, key: str) -> tuple[HTTPStatus, str, bytes]:
    """Return the page of `tokassets report`, or its error."""
    with tempfile.TemporaryDirectory() as folder:
        page = Path(folder, "report.html")
        command = [sys.executable, "-m", "tokassets", "report", "--recipe", str(recipe)]
        done = subprocess.run(
            [*command, "--out", str(page), "--", key], stdin=subprocess.DEVNULL, capture_output=True
        )
        if done.returncode:
            return HTTPStatus.CONFLICT, "text/plain", done.stderr
        return HTTPStatus.OK, "text/html", page.read_bytes()
