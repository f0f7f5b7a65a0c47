"""A stand-in for the Hub's data set API on loopback, written from huggingface_hub's requests.

It keeps the limits that the Hub documents for a free account. Its clock moves only by `sleep`.
"""

import base64
import hashlib
import json
import logging
import re
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from unittest import mock
from urllib.parse import urlencode

import huggingface_hub
from huggingface_hub import constants, hf_api
from werkzeug import Request, Response
from werkzeug.serving import make_server
from werkzeug.utils import redirect

TOKEN = "hf_dummy_token_for_tests"
LFS_BYTES = 1 << 20
WINDOW_SECONDS = 300
QUOTAS = {"api": 1000, "resolvers": 5000}  # requests in a window
COMMIT_FILES = 100  # a larger commit may time out
FOLDER_FILES = 10_000


def _json(value, status=200, headers=None):
    return Response(json.dumps(value), status, headers, content_type="application/json")


def _error(status, code):
    return _json({"error": code}, status, {"X-Error-Code": code, "X-Error-Message": code})


def _is_lfs(path, size):
    return size >= LFS_BYTES or path.endswith((".parquet", ".bin", ".gz", ".zst", ".arrow"))


@lru_cache(1024)
def _entry(path, content):
    blob = hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
    entry = {"type": "file", "path": path, "size": len(content), "oid": blob}
    if _is_lfs(path, len(content)):
        oid = hashlib.sha256(content).hexdigest()
        entry["lfs"] = {"oid": oid, "size": len(content), "pointerSize": 130}
    return entry


@dataclass
class Repository:
    gated: bool = False
    private: bool = False
    croissant: dict | None = None
    commits: dict[str, dict[str, bytes]] = field(default_factory=dict)  # oldest first

    @property
    def head(self) -> str:
        return next(reversed(self.commits))

    @property
    def files(self) -> dict[str, bytes]:
        return self.commits[self.head]

    def commit(self, files: dict[str, bytes]) -> str:
        """Make `files` the whole content."""
        state = repr([len(self.commits), [_entry(*item) for item in files.items()]])
        self.commits[hashlib.sha1(state.encode()).hexdigest()] = dict(files)
        return self.head


class Hub:
    """`env` points a process at it. `token` opens gated and private sets, and allows writing."""

    token = TOKEN

    def __init__(self, page_size: int) -> None:
        self.repositories: dict[str, Repository] = {}
        self.requests: list[tuple[str, str]] = []
        self.page_size = page_size
        self.served: list[tuple[str, int, int]] = []  # each download's file, start and stop
        self.on_request = lambda request: None  # may give the answer
        self.on_response = lambda request, response: response
        self.quotas = dict(QUOTAS)
        self.now = 0.0
        self._used: Counter[tuple[str, int]] = Counter()  # by quota and window
        self._spending: set[str] = set()
        self._throttles: dict[str, int] = {}
        self._blobs: dict[str, bytes] = {}
        self._downloads: dict[str, bytes] = {}
        self.server = make_server("127.0.0.1", 0, Request.application(self._serve), threaded=True)
        self.endpoint = f"http://127.0.0.1:{self.server.server_port}"
        self.env = {
            "HF_ENDPOINT": self.endpoint,
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    def add(self, name: str, files: dict[str, bytes], **settings) -> Repository:
        self.repositories[name] = repository = Repository(**settings)
        repository.commit(files)
        return repository

    def throttle(self, part: str, times: int) -> None:
        """Answer 429 to the next `times` requests whose address holds `part`."""
        self._throttles[part] = times

    def spend_quota_before(self, part: str) -> None:
        """The next request whose address holds `part` finds its window's quota used up."""
        self._spending.add(part)

    def sleep(self, seconds: float) -> None:
        self.now += seconds

    def _serve(self, request: Request) -> Response:
        request.get_data()
        if request.path.startswith("/cdn/"):  # it counts no requests
            return self.on_response(request, self._content(request, request.args["file"]))
        self.requests.append((request.method, request.path))
        for part, left in self._throttles.items():
            if left and part in request.url:
                self._throttles[part] -= 1
                return _json({"error": "Too many requests"}, 429)
        quota = "resolvers" if "/resolve/" in request.path else "api"
        window, passed = divmod(int(self.now), WINDOW_SECONDS)
        allowed = self.quotas[quota]
        if spent := {part for part in self._spending if part in request.url}:
            self._spending -= spent
            self._used[quota, window] = allowed
        self._used[quota, window] += not request.path.startswith("/lfs/")
        left = allowed - self._used[quota, window]
        if left < 0:
            response = _json({"error": "Too many requests"}, 429)
        else:
            response = self.on_request(request) or self.on_response(request, self._answer(request))
        response.headers["RateLimit"] = f'"{quota}";r={max(left, 0)};t={WINDOW_SECONDS - passed}'
        policy = f'"fixed window";"{quota}";q={allowed};w={WINDOW_SECONDS}'
        response.headers["RateLimit-Policy"] = policy
        return response

    def _answer(self, request: Request) -> Response:
        path, body = request.path, request.get_data()
        known = request.headers.get("Authorization") == f"Bearer {TOKEN}"
        if path == "/api/validate-yaml":
            return _json({"errors": [], "warnings": []})
        if path.startswith("/lfs/"):
            self._blobs[hashlib.sha256(body).hexdigest()] = body
            return _json({})
        if path in ("/api/repos/create", "/api/whoami-v2"):
            if not known:
                return _json({"error": "Invalid username or password."}, 401)
            return self._create(json.loads(body)) if body else _json({"name": "me", "orgs": []})
        route = re.fullmatch(
            r"(?:/api)?/datasets/([^/]+/[^/]+?)(?:\.git)?(?:/([^/]+)(?:/([^/]+)(?:/(.*))?)?)?", path
        )
        repository = self.repositories.get(route[1]) if route else None
        if repository is None or (repository.private and not known):
            return _error(404 if known else 401, "RepoNotFound")
        name, action, revision, rest = route.groups()
        if repository.gated and not known and action in ("resolve", "auth-check", "croissant"):
            return _error(401, "GatedRepo")
        if action in ("info", "preupload", "commit") and not known:
            return _json({"error": "Invalid username or password."}, 401)
        if action == "auth-check":
            return _json({})
        if action == "croissant":
            return _json(repository.croissant) if repository.croissant else _error(400, "None")
        if action == "info":
            return self._lfs_batch(json.loads(body))
        commit = repository.head if revision in (None, "main") else revision
        if commit not in repository.commits:
            return _error(404, "RevisionNotFound")
        files = repository.commits[commit]
        if action == "tree":
            return self._tree(request, files, rest or "")
        if action == "paths-info":
            asked = request.form.getlist("paths")
            return _json([item for item in _walk(files) if item["path"] in asked])
        if action == "resolve":
            return self._download(request, commit, files, rest)
        if action == "preupload":
            return _json({"files": [_mode(item, files) for item in json.loads(body)["files"]]})
        if action == "commit":
            return self._commit(name, repository, body)
        return _json(_describe(name, repository, commit))

    def _download(self, request, commit, files, path):
        if path not in files:
            response = _error(404, "EntryNotFound")
        else:
            entry = _entry(path, files[path])
            oid = entry.get("lfs", entry)["oid"]
            self._downloads[oid] = files[path]
            if "lfs" in entry and request.method == "GET":
                response = redirect(f"{self.endpoint}/cdn/{oid}?{urlencode({'file': path})}")
            else:
                response = self._content(request, path, oid)
        response.headers["X-Repo-Commit"] = commit
        return response

    def _content(self, request, path, oid=None):
        oid = oid or request.path.removeprefix("/cdn/")
        response = Response(content := self._downloads[oid])
        response.set_etag(oid)
        response.make_conditional(request, accept_ranges=True, complete_length=len(content))
        if request.method == "GET":
            span = response.content_range
            self.served.append((path, *((span.start, span.stop) if span else (0, len(content)))))
        return response

    def _tree(self, request, files, folder):
        prefix = f"{folder.rstrip('/')}/" if folder else ""
        items = [item for item in _walk(files) if item["path"].startswith(prefix)]
        if folder and not items:
            return _error(404, "EntryNotFound")
        recursive = request.args.get("recursive", "").lower() == "true"
        items = [item for item in items if recursive or "/" not in item["path"][len(prefix) :]]
        start = int(request.args.get("cursor", 0))
        stop = start + self.page_size
        link = f'<{request.base_url}?recursive={recursive}&cursor={stop}>; rel="next"'
        return _json(items[start:stop], headers={"Link": link} if stop < len(items) else None)

    def _create(self, asked):
        name = f"{asked.get('organization') or 'me'}/{asked['name']}"
        answer = {"url": f"{self.endpoint}/datasets/{name}"}
        if name in self.repositories:
            return _json({**answer, "error": "You already created this dataset repo"}, 409)
        private = bool(asked.get("private")) or asked.get("visibility") == "private"
        self.add(name, {".gitattributes": b""}, private=private)
        return _json(answer)

    def _lfs_batch(self, asked):
        objects = [
            item
            if item["oid"] in self._blobs
            else {**item, "actions": {"upload": {"href": f"{self.endpoint}/lfs/{item['oid']}"}}}
            for item in asked["objects"]
        ]
        return _json({"transfer": "basic", "objects": objects})

    def _commit(self, name, repository, body):
        files = dict(repository.files)
        if len(body.splitlines()) - 1 > COMMIT_FILES:
            return _json({"error": "The commit timed out."}, 504)
        for line in map(json.loads, body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "header" and value.get("parentCommit") not in (None, repository.head):
                return _json({"error": "A commit has happened since."}, 412)
            if kind == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile":
                files[value["path"]] = self._blobs[value["oid"]]
            elif kind == "deletedFile" and files.pop(value["path"], None) is None:
                return _error(404, "EntryNotFound")
            elif kind == "deletedFolder":
                prefix = f"{value['path'].rstrip('/')}/"
                files = {path: data for path, data in files.items() if not path.startswith(prefix)}
        folders = Counter(item["path"].rpartition("/")[0] for item in _walk(files))
        if max(folders.values(), default=0) > FOLDER_FILES:
            return _json({"error": "A folder has too many files."}, 400)
        commit = repository.commit(files)
        url = f"{self.endpoint}/datasets/{name}/commit/{commit}"
        return _json({"success": True, "commitOid": commit, "commitUrl": url})


def _walk(files):
    folders = {path[: slash.start()] for path in files for slash in re.finditer("/", path)}
    return [
        *({"type": "directory", "path": path, "oid": "0" * 40} for path in sorted(folders)),
        *(_entry(path, files[path]) for path in sorted(files)),
    ]


def _mode(item, files):
    mode = "lfs" if _is_lfs(item["path"], item["size"]) else "regular"
    answer = {"path": item["path"], "uploadMode": mode, "shouldIgnore": False}
    if item["path"] in files:
        entry = _entry(item["path"], files[item["path"]])
        answer["oid"] = entry.get("lfs", entry)["oid"]
    return answer


def _describe(name, repository, commit):
    files = repository.commits[commit]
    described = {
        "id": name,
        "author": name.split("/")[0],
        "sha": commit,
        "private": repository.private,
        "gated": "auto" if repository.gated else False,
        "siblings": [{"rfilename": path} for path in files],
    }
    if "README.md" in files:
        card = huggingface_hub.DatasetCard(files["README.md"].decode())
        described |= {"cardData": card.data.to_dict(), "description": card.text}
    return described


@contextmanager
def serve_hub(page_size: int = 1000) -> Iterator[Hub]:
    """A running Hub. This process's huggingface_hub points at it too, for the block."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    hub = Hub(page_size)
    thread = threading.Thread(target=hub.server.serve_forever, args=(0.02,), daemon=True)
    thread.start()
    read_at_import = {
        "ENDPOINT": hub.endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": hub.endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    try:
        with (
            mock.patch.multiple(constants, **read_at_import),
            mock.patch.object(hf_api.api, "endpoint", hub.endpoint),
            mock.patch.dict("os.environ", hub.env),
        ):
            _forget_clients()
            yield hub
    finally:
        hub.server.shutdown()
        thread.join()
        _forget_clients()


@contextmanager
def waiting_on(hub: Hub) -> Iterator[None]:
    """This process's waits between attempts move the Hub's clock, and take no time."""
    clock = mock.Mock(wraps=time, sleep=hub.sleep)
    with (
        mock.patch("tokassets.base.retries.time", clock),
        mock.patch("huggingface_hub.utils._http.time", clock),
    ):
        yield


def _forget_clients() -> None:
    huggingface_hub.HfFileSystem.clear_instance_cache()
    huggingface_hub.close_session()
