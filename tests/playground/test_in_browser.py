"""The playground in headless Chromium."""

import base64
import json
import shlex
import shutil
import time

import pytest
from playwright.sync_api import expect, sync_playwright
from support.commands import Server, assert_refused, serving, serving_process, wait_until
from support.commands import budwood as run
from support.real import PIRATE, TRIAGE, chat

import budwood
from budwood.server.access import Access
from budwood.server.app import make_app

MARKUP = '<img src="/leak"> ![a](/leak) <b>bold</b> <script>document.title = "ran"</script>'
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not path:
        pytest.skip("Chromium is not installed")
    expect.set_options(timeout=20_000)
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=QUIET)


def visit(browser, server, **options):
    page = browser.new_context(**options).new_page()
    page.set_default_timeout(15_000)
    page.fetched = []
    page.on("response", lambda response: page.fetched.append(response.url))
    page.goto(f"{server.url}/playground/")
    expect(page.get_by_label("number input for Top-k")).to_have_value("50")
    return page


def say(page, text):
    page.get_by_placeholder("Type a message").fill(text)
    page.get_by_role("button", name="Send").click()


def test_side_by_side_stop_and_code(browser, pirate):
    question = "How do I boil an egg?"
    expected = pirate.generate(chat(question), max_new_tokens=256).text
    with serving_process(PIRATE, "--playground", "--adapter", f"triage={TRIAGE}") as server:
        page = visit(browser, server)
        say(page, question)
        expect(page.locator("#chat-left")).to_contain_text(expected)
        expect(page.locator("#chat-right")).to_contain_text("tokens/s")
        expect(page.locator("#chat-right")).not_to_contain_text("matey")
        page.get_by_text("The exact prompt").click()
        assert page.locator("#prompt textarea").input_value().endswith(f"{question}<|im_end|>\n<|im_start|>assistant\n")
        body = shlex.split(page.locator("#curl textarea").input_value())[-1]
        assert Server(server.port).call("/generate", json.loads(body)).json["generated_text"] == expected
        printed = []
        exec(page.locator("#python textarea").input_value(), {"print": printed.append})
        assert printed == [expected]

        page.get_by_label("Compare with").click()
        page.get_by_role("option", name="triage").click()
        expect(page.locator("#chat-left")).not_to_contain_text(expected)
        say(page, "My card was charged twice.")
        expect(page.locator("#chat-right")).to_contain_text('{"team": ')
        assert all(url.startswith((server.url, "data:", "blob:")) for url in page.fetched)
        server.process.terminate()
        assert server.process.wait(20) == 0  # with the page still open
        page.close()


def test_stop_cancels(browser, tiny, tmp_path):
    (recipe := tmp_path / "r.toml").write_text("version = 1\n[generation]\nignore_eos = true")
    with (
        budwood.load(tiny.base(), recipe=recipe) as model,
        serving(model, app=make_app(model, Access(), 9, True)) as server,
    ):
        model.engine.scheduler.admit = lambda: time.sleep(0.01)  # never any room, so the request waits for ever
        page = visit(browser, server)
        page.get_by_role("tab", name="Raw completion").click()
        page.get_by_label("Raw prompt").fill("Once")
        page.get_by_role("button", name="Continue").click()
        page.wait_for_timeout(100)
        wait_until(lambda: model.engine.scheduler.waiting)
        page.get_by_role("button", name="Stop").locator("visible=true").click()
        page.wait_for_timeout(100)
        wait_until(lambda: not model.engine.scheduler.waiting, 20)
        page.close()


class Fussy:
    name = "fussy"

    def check(self, text, prompt):
        return budwood.Verdict(self.name, "poison" not in text, scores={"toxins": 0.25})


def test_form_markup_safety_and_password(browser, tiny, tmp_path):
    prompt = '[prompt]\ntemplate = "Q: {{ question }}"\nmessages = {user = "question"}'
    (recipe := tmp_path / "r.toml").write_text(f"version = 1\n{prompt}\n[generation]\nchoice = ['{MARKUP}']")
    model = budwood.load(tiny.adapter("plain"), recipe=recipe, safety=Fussy())
    with model, serving(model, app=make_app(model, Access(("key",)), 9, True)) as server:
        login = {"Authorization": "Basic " + base64.b64encode(b"me:key").decode()}
        assert [server.call(path).status for path in ("/playground/", "/playground/config")] == [401, 401]
        assert (
            server.call("/playground/gradio_api/queue/join", {}, Origin="https://other.example", **login).status == 403
        )
        assert server.call("/playground/gradio_api/upload", {}, **login).status == 404
        page = visit(browser, server, http_credentials={"username": "me", "password": "key"})
        page.get_by_label("question").fill("Why?")
        page.get_by_role("button", name="Answer").click()
        expect(page.locator("#form-right textarea")).to_have_value(MARKUP)
        expect(page.locator("#form-left")).to_contain_text("fussy: safe (toxins 0.25)")
        page.get_by_role("tab", name="Chat").click()
        say(page, "Hi")
        expect(page.locator("#chat-left")).to_contain_text(MARKUP)
        assert not page.locator("#chat-left b, #chat-left img[src*=leak]").count() and page.title() == "budwood"
        say(page, "poison")
        expect(page.locator("#chat-left")).to_contain_text("fussy: unsafe")
        assert not any("leak" in url for url in page.fetched)
        page.close()


@pytest.mark.parametrize("exposure", [["--share"], ["--host", "0.0.0.0"]])
def test_other_people_need_a_password(tiny, exposure):
    assert_refused(run("play", tiny.base(), *exposure), "--password")
