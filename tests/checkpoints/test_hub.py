"""Hub names, against a stand-in for the Hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support.commands import assert_refused, budwood

COMMIT = "a" * 40


@pytest.fixture(scope="module")
def hub(tiny):
    files = {
        f"{place}/{path.name}": path.read_bytes()
        for place in ("step-2", "step-2/older")
        for path in tiny.adapter("plain").iterdir()
    }
    paths = {"Transformer": "", "Pooling": "1_Pooling"}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for kind, path in paths.items()]
    files |= {f"search/{path.name}": path.read_bytes() for path in tiny.adapter("plain").iterdir()}
    files["search/modules.json"] = json.dumps(modules).encode()
    files["search/1_Pooling/config.json"] = b'{"pooling_mode": "mean"}'
    fetched = []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            path, headers, status = self.path.partition("?")[0], {}, 200
            body = files.get(name := path.partition(f"/resolve/{COMMIT}/")[2])
            if "/gated" in path or "/absent" in path:
                status, headers = (
                    (403, {"X-Error-Code": "GatedRepo"})
                    if "/gated" in path
                    else (404, {"X-Error-Code": "RepoNotFound"})
                )
            elif body is not None:
                headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest()}
                fetched.append(name)
            elif "/tree/" in path:
                body = json.dumps(
                    [
                        {"type": "file", "path": n, "size": len(d), "oid": hashlib.sha1(d).hexdigest()}
                        for n, d in files.items()
                    ]
                ).encode()
            elif path.endswith(("/revision/v2", COMMIT)):
                body = json.dumps(
                    {"id": "me/lora", "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}
                ).encode()
            else:
                status, headers = 404, {"X-Error-Code": "RevisionNotFound"}
            self.send_response(status)
            for header in (headers | {"Content-Length": len(body or b"")}).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write((body or b"") * (self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        server.fetched = fetched
        yield server
        server.shutdown()


@pytest.fixture
def run(hub, tmp_path):
    variables = {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(tmp_path),
        "HF_HUB_CACHE": str(tmp_path),
    }
    return lambda *arguments, **more: budwood("run", *arguments, "Hi", "--max-new-tokens", 5, **variables | more)


def test_subfolder_and_revision_then_offline(tiny, hub, run):
    expected = run(tiny.adapter("plain")).stdout
    assert run("me/lora/step-2@v2").stdout == expected
    assert sorted(set(hub.fetched)) == ["step-2/adapter_config.json", "step-2/adapter_model.safetensors"]
    assert run("me/lora/step-2", "--revision", "v2", HF_HUB_OFFLINE="1").stdout == expected


def test_an_embedding_models_subfolders_come_too(run):
    assert_refused(run("me/lora/search@v2"), "embed has no option 'max_new_tokens'")  # so it has loaded


@pytest.mark.parametrize(
    ("name", "cause"),
    [("me/gated", "is gated"), ("me/absent", "no model on the Hub"), ("me/lora@v9", "no revision 'v9'")],
)
def test_refusals(run, name, cause):
    assert_refused(run(name), cause)


def test_unreachable(run):
    with ThreadingHTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler, bind_and_activate=False) as deaf:
        deaf.server_bind()
        assert_refused(run("me/lora", HF_ENDPOINT=f"http://127.0.0.1:{deaf.server_port}"), "cannot be reached")
