"""The playground in headless Chromium. It is one file, so that its tests share one browser and few servers."""

import base64
import json
import re
import shlex
import shutil
import threading
from contextlib import chdir, contextmanager

import pytest
from peft import LoraConfig, get_peft_model
from playwright.sync_api import expect, sync_playwright
from support.commands import assert_refused, paused, serving, serving_process, wait_until
from support.commands import budwood as run
from support.real import chat
from support.tiny import CONTROLS, VOCABULARY, make_tokenizer
from support.visitor import Visitor
from transformers import AutoModelForSequenceClassification

import budwood
from budwood.server.access import Access
from budwood.server.app import make_app

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]
DESKTOP = {"width": 1280, "height": 900}
PHONE = {"width": 375, "height": 667}
PASSWORD = "key"
LENGTH = 12
BASE = "models/a-base-with-a-name-that-is-too-long-for-one-line-of-a-phone"
MARKUP = '<img src="/leak"> ![a](/leak) <b>bold</b> <script>document.title = "ran"</script> ${1 + 1} {{value}}'
RECIPES = {
    "qa": """
        [fields]
        tone = "kind"
        hints = ["one", "two"]
        [prompt]
        template = "Tone: {{ tone }}. {% for hint in hints %}({{ hint }}){% endfor %} Q: {{ question }} A:"
        messages = { user = "question" }
        [generation]
        do_sample = true
        temperature = 0.5
        repetition_penalty = 3
    """,
    "titles": '[prompt]\ntemplate = "{{ question }} Title:"\nstring = "question"',
    "parrot": f"[generation]\nchoice = ['{MARKUP}']\nallowed_token_ids = {list(range(VOCABULARY))}",
    "search": 'pooling = "mean"',
}


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    """A base that writes only words, and adapters that name it by a relative path."""
    folder = tmp_path_factory.mktemp("playground")
    tokenizer = make_tokenizer()
    words = [token for token in range(len(CONTROLS), VOCABULARY) if tokenizer.decode(token).strip(" ").isalpha()]
    defaults = {"allowed_token_ids": words, "max_new_tokens": LENGTH}
    (tiny.copy(tiny.base(), folder / BASE) / "generation_config.json").write_text(json.dumps(defaults))

    for name, kind in {"main": "plain", "dora": "dora", **dict.fromkeys(RECIPES, "rslora")}.items():
        tiny.copy(tiny.adapter(kind), folder / name)
    for name, recipe in RECIPES.items():
        (folder / name / "budwood.toml").write_text(f"version = 1\n{recipe}")
    classifier = AutoModelForSequenceClassification.from_pretrained(tiny.base())
    get_peft_model(classifier, LoraConfig(task_type="SEQ_CLS")).save_pretrained(folder / "guard")
    for file in folder.glob("*/adapter_config.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": BASE}))
    return folder


@contextmanager
def playground(model, port=0, keys=()):
    """The server, with the model and all the streams that it has started."""
    submit = model.submit
    with serving(model, app=make_app(model, Access(keys), with_playground=True), port=port) as server:
        server.model, server.streams = model, []
        model.submit = lambda request: server.streams.append(stream := submit(request)) or stream
        try:
            yield server
        finally:
            model.submit = submit


def load(folder, **options):
    return budwood.load(folder / "main", base=folder / BASE, served_name="main", threads=1, speculate=False, **options)


@pytest.fixture(scope="module")
def server(folder):
    adapters = {name: folder / name for name in ("dora", *RECIPES)}
    with load(folder, adapters=adapters) as model, playground(model) as server:
        yield server


class Fussy:
    """It holds a text for as long as that stage's gate is shut."""

    name = "fussy"

    def __init__(self):
        self.gates = {"prompt": threading.Event(), "output": threading.Event()}

    def check(self, text, prompt):
        self.gates["prompt" if prompt is None else "output"].wait()
        return budwood.Verdict(self.name, "poison" not in text, scores={"toxins": 0.25 if prompt is None else 0.5})


@pytest.fixture(scope="module")
def context():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not path:
        pytest.skip("Chromium is not installed")
    expect.set_options(timeout=30_000)
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=QUIET).new_context(
            viewport=DESKTOP,
            http_credentials={"username": "me", "password": PASSWORD},
            permissions=["clipboard-read", "clipboard-write"],
        )


@pytest.fixture
def visit(context):
    yield lambda server: Visitor(context.new_page(), server)
    for page in context.pages:
        page.close()


def last_prompts(server):
    return [stream.request.prompt.text for stream in server.streams[-2:]]


def last_messages(server):
    """Of the left side, where there are two."""
    return [message["content"] for message in server.streams[-2].request.prompt.messages]


def test_a_conversation_with_each_strength(visit, server):
    model, visitor = server.model, visit(server)
    visitor.ask("One")
    first = visitor.answer("chat-left")
    assert first == model.generate(chat("One")).text
    assert visitor.answer("chat-right") == model.generate(chat("One"), adapter="base").text != first
    visitor.ask("Two")
    assert last_messages(server) == ["One", first, "Two"]
    visitor.left.get_by_text("Copy").first.click()
    assert visitor.page.evaluate("navigator.clipboard.readText()") == first

    visitor.number("Strength").first.fill("-0.5")
    expect(visitor.left.locator("h2")).to_have_text("main")  # which wrote what is shown
    visitor.ask("One")
    expect(visitor.left.locator("h2")).to_have_text("main*-0.5")
    assert visitor.answer("chat-left") == model.generate(chat("One"), adapter="main*-0.5").text != first

    visitor.choose("dora", "Compare with")
    visitor.number("Strength").last.fill("0.5")
    visitor.say("Three")
    expect(visitor.right).to_contain_text("dora cannot be scaled")
    visitor.choose("Nothing", "Compare with")
    expect(visitor.right).to_have_count(0)
    visitor.type_model("qa*0.5+main")
    expect(visitor.number("Strength").first).to_be_disabled()
    visitor.ask("Four")
    assert server.streams[-1].request.finetune.name == "qa*0.5+main"
    assert all(url.startswith((server.url, "data:", "blob:")) for url in visitor.fetched)


def test_clear_and_another_model_start_afresh(visit, server):
    visitor = visit(server)
    for interrupt in (lambda: visitor.press("Clear"), lambda: visitor.choose("dora")):
        visitor.ask("Old")
        with paused(server.model):
            visitor.say("Unfinished")
            expect(visitor.detail("prompt")).to_have_value(re.compile("Unfinished"))
            interrupt()
            expect(visitor.page.locator("#chat .turn")).to_have_count(0)
            expect(visitor.detail("curl")).to_have_value("")
            wait_until(lambda: not any(stream.running for stream in server.streams))
        visitor.ask("New")
        assert last_messages(server) == ["New"]

    visitor.open("Raw completion")
    visitor.page.get_by_label("Raw prompt").fill("Once")
    visitor.press("Continue")
    assert visitor.answer("raw-left") == server.model.generate("Once", adapter="dora", raw=True).text
    visitor.choose("main")
    expect(visitor.page.locator("#raw-left")).to_have_text("main")


def test_text_stays_text(visit, server):
    visitor = visit(server)
    visitor.choose("parrot")
    visitor.number("Length").fill("200")
    typed = f"echo $$ prints the PID, and kill $$ ends it {MARKUP}"
    visitor.ask(typed)
    assert visitor.left.locator(".asked").inner_text() == typed
    assert visitor.answer("chat-left") == MARKUP

    visitor.type_model("<b>bold</b>")
    expect(visitor.page.locator("#problem")).to_contain_text("There is no adapter '<b>bold</b>'")
    assert visitor.page.title() == "budwood" and not any("leak" in url for url in visitor.fetched)


def test_snippets_give_the_answer_from_any_folder(visit, folder, tmp_path):
    def assert_reproduced(panel):
        answer = visitor.answer(panel)
        body = shlex.split(visitor.detail("curl").input_value(), comments=True)[-1]
        assert server.call("/generate", json.loads(body)).json["generated_text"] == answer
        program = {"print": (printed := []).append}
        with chdir(tmp_path):
            exec(visitor.detail("python").input_value(), program)
        program["model"].close()
        assert printed == [answer] and len(program["result"].verdicts) == 2

    (folder / "bans.toml").write_text("version = 1\n[generation]\nbad_words = ['e', 'a']")
    options = {"base": f"./{BASE}", "recipe": "bans.toml", "safety": "classifier:guard?labels=LABEL_1&threshold=1"}
    with (
        chdir(folder),
        budwood.load("main", adapters={"qa": "qa"}, threads=1, **options) as model,
        playground(model) as server,
    ):
        visitor = visit(server)
        visitor.number("Temperature").fill("1")
        visitor.number("Strength").first.fill("0.5")
        visitor.ask('It\'s "quoted"')
        assert_reproduced("chat-left")

        visitor.choose(model.base.finetune.name)
        visitor.choose("qa", "Compare with")
        expect(visitor.number("Strength").first).to_be_disabled()
        for question in ("Why?", "What is </s>?"):  # the second is a control token only in a raw prompt
            visitor.ask(question)
            assert_reproduced("chat-left")

        visitor.page.get_by_label("Seed").fill("none")
        visitor.say("Refused")
        expect(visitor.left).to_contain_text("Seed must be a whole number")
        for name in ("prompt", "curl", "python"):
            expect(visitor.detail(name)).to_have_value("")


def test_the_conversation_outlives_the_server(visit, server):
    model = server.model
    with playground(model) as first:
        visitor = visit(first)
        visitor.choose("dora")
        visitor.number("Length").fill("5")
        visitor.ask("One")
    with playground(model, first.port) as second:
        visitor.ask("Two")
        assert last_messages(second)[::2] == ["One", "Two"]

    visitor.say("Three")
    expect(visitor.page.get_by_text("Attempting reconnection")).to_be_visible()
    with playground(model, first.port) as third:
        expect(visitor.page.get_by_text("Attempting reconnection")).to_have_count(0)
        expect(visitor.left.locator(".asked")).to_have_text(["One", "Two"])
        expect(visitor.box).to_have_value("Three")
        visitor.ask("Three")
        assert last_messages(third)[::2] == ["One", "Two", "Three"]
        request = third.streams[-2].request
        assert (request.finetune.name, request.settings.max_new_tokens) == ("dora", 5)


def test_settings_and_typing_are_kept(visit, server):
    visitor = visit(server)
    length, temperature = visitor.number("Length"), visitor.number("Temperature")
    length.fill("7")
    visitor.page.locator(".head", has=length).get_by_label("Reset to default value").click()
    expect(length).to_have_value(str(LENGTH))

    length.fill("512")
    visitor.say("long " * 300)
    expect(visitor.left).to_contain_text("but Length is 512")
    expect(visitor.box).to_have_value("long " * 300)

    visitor.choose("qa")
    visitor.open("Form")
    visitor.page.get_by_label("question").fill("Why?")
    visitor.page.get_by_label("tone").fill("rude")
    visitor.choose("titles")
    expect(visitor.page.get_by_label("tone")).to_be_hidden()
    expect(visitor.page.get_by_label("question")).to_have_value("Why?")
    visitor.choose("qa")
    expect(visitor.page.get_by_label("tone")).to_have_value("rude")
    assert (length.input_value(), temperature.input_value()) == ("512", "0")

    visitor.press("Use the model's settings")
    expect(temperature).to_have_value("0.5")
    expect(length).to_have_value(str(LENGTH))

    with paused(server.model):
        visitor.press("Answer")
        expect(visitor.detail("prompt")).to_have_value(re.compile("rude"))
        visitor.page.reload()
        visitor.open("Form")
        expect(visitor.page.locator("#form-left")).to_contain_text("Stopped, since the page lost its connection")
        wait_until(lambda: not any(stream.running for stream in server.streams))
    expect(visitor.page.get_by_label("tone")).to_have_value("rude")


def test_safety_checks_and_the_password(visit, folder):
    fussy = Fussy()
    with load(folder, safety=fussy) as model, playground(model, keys=(PASSWORD,)) as server:
        login = {"Authorization": "Basic " + base64.b64encode(f"me:{PASSWORD}".encode()).decode()}
        calls = "/playground/gradio_api"
        assert [server.call(path).status for path in ("/playground/", "/playground/config")] == [401, 401]
        assert server.call(f"{calls}/queue/join", {}, Origin="https://other.example", **login).status == 403
        assert server.call(f"{calls}/upload", {}, **login).status == 404

        visitor = visit(server)
        visitor.say("poison")
        expect(visitor.left).to_contain_text("Checking the prompt")
        visitor.press("Stop")
        expect(visitor.left).to_contain_text("Stopped")
        expect(visitor.box).to_have_value("poison")

        fussy.gates["prompt"].set()
        with paused(model):
            visitor.say("Harmless")
            expect(visitor.left).to_contain_text("It is shown once it has been checked")
        expect(visitor.left).to_contain_text("Checking the answer")
        fussy.gates["output"].set()
        expect(visitor.left).to_contain_text("Prompt · fussy: safe (toxins 0.25)")
        expect(visitor.left).to_contain_text("Answer · fussy: safe (toxins 0.5)")
        assert last_messages(server) == ["Harmless"]

        visitor.say("More poison")
        expect(visitor.left).to_contain_text("The prompt did not pass the safety checks")
        expect(visitor.box).to_have_value("More poison")
        visitor.ask("Sorry")
        assert last_messages(server)[::2] == ["Harmless", "Sorry"]


def test_a_recipe_on_the_right_side_alone(visit, server):
    visitor = visit(server)
    page = visitor.page
    visitor.choose("qa", "Compare with")
    expect(page.locator("#chat")).to_contain_text("This is no conversation")
    for question in ("One", "Two"):
        visitor.ask(question)
        assert last_prompts(server) == [f"Tone: kind. (one)(two) Q: {question} A:"] * 2
    expect(visitor.left.locator(".asked")).to_have_text(["Two"])

    visitor.open("Form")
    labels = page.locator("#form [data-testid=block-info]").locator("visible=true")
    expect(labels).to_have_text(["question (required)", "tone", "hints"])
    visitor.press("Answer")
    expect(page.locator("#form-left")).to_contain_text("Fill in question.")
    page.get_by_label("question").fill("Why?")
    page.get_by_label("hints").fill('["three"]')
    visitor.press("Answer")
    visitor.answer("form-right")
    assert last_prompts(server) == ["Tone: kind. (three) Q: Why? A:"] * 2

    visitor.choose("titles", "Compare with")
    expect(page.locator("#form-right")).to_have_text("titles")
    visitor.open("Chat")
    visitor.ask("Three")
    assert last_prompts(server) == ["Three Title:"] * 2

    page.get_by_label("Model", exact=True).click()
    expect(page.get_by_role("option", name="titles")).to_be_visible()
    expect(page.get_by_role("option", name="search")).to_have_count(0)
    visitor.type_model("search")
    expect(page.locator("#problem")).to_contain_text("search gives embeddings, so it cannot generate")


def test_on_a_phone_in_the_dark(visit, server):
    visitor = visit(server)
    page = visitor.page
    page.set_viewport_size(PHONE)
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_class(re.compile("dark"))
    expect(page.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)
    expect(visitor.box).to_be_in_viewport(ratio=1)
    heading = visitor.right.locator("h2")
    expect(heading).to_have_text(server.model.base.finetune.name)
    assert heading.evaluate("heading => heading.scrollWidth <= heading.clientWidth")
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]

    with paused(server.model, after_steps=4):
        visitor.say("One")
        expect(visitor.left.locator(".answer")).to_be_visible()
        visitor.press("Stop")
        expect(visitor.left).to_contain_text("Stopped.")
        assert not any(stream.running for stream in server.streams)
    stopped = visitor.left.locator(".answer").text_content()
    visitor.ask("Two")
    assert last_messages(server) == ["One", stopped, "Two"]

    visitor.say("long " * 2000)
    color = visitor.left.locator(".failed").evaluate("note => getComputedStyle(note).color")
    red, green, blue = map(int, re.findall(r"\d+", color))
    assert red > max(green, blue) + 50 and green > 128  # and light


def test_an_open_page_lets_the_server_stop(visit, folder):
    with serving_process(folder / "main", "--base", folder / BASE, "--threads", 1, "--playground") as server:
        visit(server)
        server.process.terminate()
        assert server.process.wait(20) == 0


@pytest.mark.parametrize("exposure", [["--share"], ["--host", "0.0.0.0"]])
def test_other_people_need_a_password(tiny, exposure):
    assert_refused(run("play", tiny.base(), *exposure), "--password")
