import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from tokassets.base.errors import RecipeError, TokassetsError
from tokassets.tokenizers.freezing.revisions import resolve_revision


@pytest.fixture
def answer(tmp_path, monkeypatch):
    """What a Hub on the loopback address answers to every request."""
    answer = {"status": 200, "code": "", "requests": 0}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            answer["requests"] += 1
            body = json.dumps({"id": "me/model", "sha": "c" * 40}).encode()
            self.send_response(answer["status"])
            self.send_header("X-Error-Code", answer["code"])
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("TOKASSETS_RETRY_SECONDS", "0")
        yield answer
        server.shutdown()


def test_a_branch_takes_one_request_and_a_commit_none(answer):
    assert resolve_revision("me/model", "main") == "c" * 40
    assert resolve_revision("me/model", "a" * 40) == "a" * 40
    assert answer["requests"] == 1


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (401, "RepoNotFound", "no file or folder 'me/model'"),
        (403, "GatedRepo", "Accept its terms"),
        (404, "RevisionNotFound", "no revision 'main'"),
    ],
)
def test_refusals_name_their_remedy(answer, status, code, message):
    answer.update(status=status, code=code)
    with pytest.raises(RecipeError, match=message):
        resolve_revision("me/model", "main")


def test_in_an_outage_the_cache_answers(answer, tmp_path):
    answer["status"] = 503
    with pytest.raises(TokassetsError, match="Gave up asking the Hub"):
        resolve_revision("me/model", "main")
    (tmp_path / "models--me--model/refs").mkdir(parents=True)
    (tmp_path / "models--me--model/refs/main").write_text("b" * 40)
    assert resolve_revision("me/model", "main") == "b" * 40
