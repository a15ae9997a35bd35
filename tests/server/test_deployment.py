"""A server that is written down in a file, says what it is, and keeps a log."""

import json
import os
import shutil
import uuid
from datetime import datetime

import pytest
from support.commands import budwood as command
from support.commands import serving, serving_process, wait_until
from support.edits import edit_json
from support.readouts import served_adapters, write_recipe

import budwood
from budwood.cli.config_file import read_config
from budwood.deployment import Deployment, over_environment

CONFIG = """version = 1
model = "models/main"
quantize = "int8"
max-queue = 7
api_key = "k"
log_format = "json"
adapter_dir = "more"
served_name = "from-the-file"

[adapters]
second = "./models/second"
"""
KEY = {"Authorization": "Bearer k"}


def test_a_config_from_another_folder_with_overrides_and_a_json_log(tiny, tmp_path):
    main = tiny.copy(tiny.adapter("plain"), tmp_path / "models" / "main")
    tiny.copy(tiny.adapter("rslora"), tmp_path / "models" / "second")
    (tiny.copy(tiny.adapter("plain"), tmp_path / "more" / "broken") / "adapter_model.safetensors").write_text("junk")
    (tmp_path / "serve.toml").write_text(CONFIG, "utf-8-sig", newline="\r\n")
    proxys_id = str(uuid.uuid4())
    arguments = "--config", tmp_path / "serve.toml", "--served-name", "legal"
    with serving_process(*arguments, BUDWOOD_QUANTIZE="nf4", BUDWOOD_SERVED_NAME="from-a-variable") as server:

        def complete(model, **headers):
            return server.call(
                "/v1/completions", {"model": model, "prompt": "secret", "max_tokens": 1}, **KEY, **headers
            )

        info = server.call("/info", **KEY)
        assert [info.json[key] for key in ("model_id", "quantize", "max_concurrent_requests")] == ["legal", "nf4", 7]
        assert info.json["base_model_id"] == tiny.base().name and set(info.json["adapters"]) == {"legal", "second"}
        by_old_names = complete(str(main), **{"X-Request-Id": proxys_id}), complete(str(tiny.base()))
        assert [reply.json["model"] for reply in by_old_names] == ["legal", tiny.base().name]
        unknown, broken = complete("secret", **{"X-Request-Id": "a secret"}), complete("broken")
        assert (unknown.status, broken.status) == (404, 500) and "damaged" in broken.text
        for reply in (info, *by_old_names, unknown, broken, server.call("/v1/models", **KEY)):
            assert str(tmp_path) not in reply.text and str(tiny.folder) not in reply.text
        replies = [by_old_names[0], unknown, broken, server.call("/chat/completions?q=secret", {}, **KEY)]
        replies += [
            server.call("/info"),
            server.call("/generate", {"inputs": "x", "parameters": {"top_k": "secret"}}, **KEY),
        ]
        wait_until(lambda: replies[-1].headers["x-request-id"] in "".join(server.log))

    assert "secret" not in "".join(server.log) and replies[0].headers["x-request-id"] == proxys_id
    by_id = {line.get("request_id"): line for line in map(json.loads, server.log)}
    lines = [by_id[reply.headers["x-request-id"]] for reply in replies]
    assert all(datetime.fromisoformat(line["time"]).tzinfo for line in lines)
    assert [(line["path"], line["status"], line.get("error", "")[:14]) for line in lines] == [
        ("/v1/completions", 200, ""),
        ("/v1/completions", 404, "no such adapte"),
        ("/v1/completions", 500, "broken/adapter"),
        ("/chat/completions", 404, "no such route"),
        ("/info", 401, "wrong or missi"),
        ("/generate", 422, "invalid reques"),
    ]
    assert lines[0]["adapter"] == "legal" and lines[-1]["field"] == "top_k"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('model = "a"', "first line must be `version = 1`"),
        ("version = 2\nnovelty = 1", "needs a newer budwood"),
        ('version = 1\nquantise = "nf4"', "Did you mean 'quantize'"),
        ('version = 1\nport = "80"', "port must be a whole number"),
        ("version = 1\napi_key = 12345", "api_key must be a list of strings"),
        ("version = 1\n[adapters]\nthreads = 2", "Options go above"),
        ("version = 1\nmax_queue = 1\nmax-queue = 2", "twice"),
        ('version = 1\nmodel = "tests"', "paths start at the config's own folder"),
        ("version = ", "Invalid value"),
    ],
)
def test_a_faulty_config_names_its_fault(tmp_path, text, cause):
    (tmp_path / "serve.toml").write_text(text)
    with pytest.raises(budwood.BudwoodError, match=cause):
        read_config(tmp_path / "serve.toml")


def test_paths_start_at_the_file_and_ids_stay(tmp_path, monkeypatch):
    (tmp_path / "guard").mkdir()
    checkers = '["classifier:guard?threshold=0.9", "topics:a?model=guard", "classifier:mine", "azure"]'
    lines = ['model = "me/lora"', 'revision = "v2"', 'recipe = "Alpaca"', 'base = "../base"', f"safety = {checkers}"]
    (tmp_path / "serve.toml").write_text("\n".join(["version = 1", *lines, 'adapters = {mine = "me/guard"}']))
    written = read_config(tmp_path / "serve.toml")
    guard = tmp_path / "guard"
    assert written.model == "me/lora" and written.loading == {
        "revision": "v2",
        "recipe": "Alpaca",
        "base": str(tmp_path.parent / "base"),
        "safety": [f"classifier:{guard}?threshold=0.9", f"topics:a?model={guard}", "classifier:mine", "azure"],
    }
    assert "revision" not in written.under(over_environment(Deployment("me/other"))).loading
    monkeypatch.setenv("BUDWOOD_REVISION", "v3")
    assert written.under(over_environment(Deployment("me/other"))).loading["revision"] == "v3"


def test_a_short_name_takes_no_other_adapters(tiny, tmp_path):
    main = tiny.copy(tiny.adapter("plain"), tmp_path / "new" / "legal")
    tiny.copy(tiny.adapter("rslora"), tmp_path / "old" / "legal")
    with budwood.load(main, adapter_dir=tmp_path / "old", hide_paths=True) as model:
        assert model.adapters.names() == ["new/legal", tiny.base().name, "legal"]
    with pytest.raises(budwood.LoadError, match="already names"):
        budwood.load(main, adapter_dir=tmp_path / "old", served_name="legal")


def test_the_version():
    assert command("--version").stdout == f"budwood {budwood.__version__}\n"


def test_identity_follows_what_changes_the_text(tiny, tmp_path):
    commit = "c" * 40
    base = tmp_path / "snapshots" / commit
    shutil.copytree(tiny.base(), base)
    folder = tiny.copy(tiny.adapter("plain"), tmp_path / "adapters" / "a")
    options = {"adapter_dir": folder.parent, "hide_paths": True}

    def fingerprint(server, name="a"):
        return server.call("/v1/completions", {"model": name, "prompt": "Hi", "max_tokens": 1}).json[
            "system_fingerprint"
        ]

    def entry(server):
        return next(one for one in server.call("/v1/models").json["data"] if one["id"] == "a")

    with budwood.load(base, threads=1, **options) as model, serving(model) as server:
        assert server.call("/info").json["base_model_sha"] == commit and entry(server)["digest"] is None
        seen = [fingerprint(server), fingerprint(server, "base"), fingerprint(server, "a*0.5")]
        first = entry(server)
        assert first["system_fingerprint"] == seen[0] and first["digest"] == model.adapters.get("a").adapter.digest
        with budwood.load(tiny.base(), threads=2, **options) as same, serving(same) as twin:
            assert fingerprint(twin) == seen[0]
        with budwood.load(base, quantize="nf4", **options) as other, serving(other) as twin:
            seen.append(fingerprint(twin))
        write_recipe(folder, "[generation]", "top_k = 3")
        seen.append(fingerprint(server))
        edit_json(folder / "adapter_config.json", lora_alpha=1)
        seen.append(fingerprint(server))
        assert len(set(seen)) == len(seen) and entry(server)["reload_error"] is None

        serving_digest = entry(server)["digest"]
        os.truncate(folder / "adapter_model.safetensors", 100)
        assert fingerprint(server) == seen[-1] and entry(server)["digest"] == serving_digest != first["digest"]
        assert (
            "truncated" in entry(server)["reload_error"] == server.call("/info").json["adapters"]["a"]["reload_error"]
        )


def test_the_docs_examples_run(tiny):
    with budwood.load(tiny.base(), adapters=served_adapters(tiny)) as model, serving(model, api_keys=("k",)) as server:
        for path, operations in server.call("/openapi.json").json["paths"].items():
            if "post" in operations and "lora_adapter" not in path:
                example = operations["post"]["requestBody"]["content"]["application/json"]["example"]
                assert server.call(path, example, **KEY).status == 200, path


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_docs_page_works_with_no_internet(model):
    from playwright.sync_api import expect, sync_playwright

    with serving(model, api_keys=("k",)) as server, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        elsewhere = []
        page.route(lambda url: not url.startswith(server.url), lambda route: (elsewhere.append(route), route.abort()))
        page.goto(f"{server.url}/docs")
        page.get_by_role("button", name="Authorize", exact=True).click()
        page.locator(".modal-ux input").fill("k")
        page.get_by_role("button", name="Apply credentials").click()
        page.get_by_role("button", name="Close").first.click()
        page.get_by_text("OpenAI: answer a chat").click()
        page.get_by_role("button", name="Try it out").click()
        page.get_by_role("button", name="Execute").click()
        expect(page.locator(".live-responses-table")).to_contain_text("chat.completion", timeout=60_000)
        assert not elsewhere
