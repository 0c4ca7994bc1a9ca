"""A Hub of our own on the loopback interface, which fails as it is told to."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from turnout import UserError
from turnout.base.hub import Repository

FILES = {"config.json": b"{}", "tokenizer_config.json": b'{"eos_token": "</s>"}'}


@pytest.fixture
def failures(tmp_path, monkeypatch):
    """The statuses with which the next requests are answered."""
    statuses = []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            body = FILES.get(self.path.rpartition("/")[2], b"")
            headers = {"X-Repo-Commit": "a" * 40, "ETag": f'"{hashlib.sha256(body).hexdigest()}"'}
            if statuses:
                status, body, headers = statuses.pop(), b"", {}
            elif (status := 200 if body else 404) == 404:
                headers["X-Error-Code"] = "EntryNotFound"
            self.send_response_only(status)
            for header in (headers | {"Content-Length": len(body)}).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        def do_HEAD(self):
            self.do_GET()

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("time.sleep", lambda seconds: None)
        yield statuses
        server.shutdown()


@pytest.fixture
def model(failures):
    model = Repository("acme/model")
    assert model.read_json("config.json") == {}
    return model


@pytest.mark.parametrize("status", [429, 500, 503])
def test_a_passing_error_is_retried(model, failures, status):
    failures += [status] * 3
    assert model.read_json("tokenizer_config.json") == {"eos_token": "</s>"}


@pytest.mark.parametrize("status", [401, 403, 429, 503])
def test_a_lasting_error_is_reported_and_never_taken_for_a_missing_file(model, failures, status):
    failures += [status] * 100
    with pytest.raises(UserError, match=rf"tokenizer_config\.json is not available.*{status}"):
        model.find("tokenizer_config.json")


def test_a_missing_file_is_remembered_and_a_mirrors_plain_404_counts(model, failures):
    assert model.find("added_tokens.json") is None
    failures += [404]
    assert model.find("added_tokens.json") is None and failures
    assert model.find("vocab.json") is None and not failures


def test_in_offline_mode_the_cache_is_all_that_there_is(model, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    cached = Repository("acme/model")
    assert (cached.read_json("config.json"), cached.find("tokenizer_config.json")) == ({}, None)
