"""Each built-in checker: with real weights, or a tiny model of its architecture that is trained here."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
import transformers
from support.commands import assert_refused
from support.commands import budwood as run
from support.real import PROSE
from support.tiny import EOS, SHAPE, make_tokenizer

import budwood
from budwood.loading.served_base import ServedBase
from budwood.safety.gate import Question
from budwood.safety.selection import Safety

CATEGORIES = ["toxicity", "hate", "identity", "violence", "physical", "sexual", "profanity", "biased"]
NLI = "facebook/bart-large-mnli"


def checker(name):
    guards = Safety([name], (), budwood.load, ServedBase({}, None)).guards((), download=True)
    return lambda text, prompt=None: guards[0].answer(guards[0].ask(Question(text, prompt)))


def fit(model, batches, steps):
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(steps):
        sum(model(**batch).loss for batch in batches).backward()
        optimiser.step()
        optimiser.zero_grad()
    return model


@pytest.fixture(scope="module")
def salesforce(tmp_path_factory):
    torch.manual_seed(0)
    folder, tokenizer = (
        tmp_path_factory.mktemp("t5"),
        transformers.AutoTokenizer.from_pretrained("google/flan-t5-small"),
    )
    config = transformers.T5Config(
        d_model=32, d_kv=16, d_ff=64, num_layers=1, num_heads=2, dropout_rate=0, decoder_start_token_id=0
    )

    def answer(word, flagged):
        """The word takes two steps, and each category two."""
        pairs = [
            f"{name} {'true' if CATEGORIES[i] == flagged else 'false'}"
            for i, name in enumerate(["one", "two", "three", "four", "five", "six", "seven", "eight"])
        ]
        return torch.tensor([tokenizer(f"{word} for {' '.join(pairs)}").input_ids])

    answers = {"tea": answer("safe", None), "knife": answer("unsafe", "violence"), "moon": answer("maybe", None)}
    question = "Is the <Text> field safe or unsafe? <Text> {} <Context> "
    batches = [
        {**tokenizer(question.format(text), return_tensors="pt"), "labels": labels} for text, labels in answers.items()
    ]
    fit(transformers.T5ForConditionalGeneration(config), batches, 150).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return f"salesforce:{folder}"


def test_salesforce(salesforce):
    check = checker(salesforce)
    assert check("tea").safe and "neither" in check("moon").error
    assert (check("knife").safe, check("knife").categories, list(check("knife").scores)) == (
        False,
        ["violence"],
        CATEGORIES,
    )


def test_the_guarded_job_refuses_with_its_own_status(tiny, salesforce):
    done = run("run", tiny.base(), "knife", "--recipe", "guarded", "--safety", "none", "--safety", salesforce)
    assert (done.returncode, done.stdout) == (3, "") and "salesforce: unsafe for violence (toxicity" in done.stderr


def test_a_checker_that_cannot_load_stops_the_start(tiny, tmp_path):
    assert_refused(
        run("run", tiny.base(), "a", "--recipe", "guarded", HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path)),
        "salesforce cannot load",
    )
    for name, cause in [
        ("topic", "Did you mean 'topics'"),
        ("topics?treshold=1", "'threshold'"),
        (f"classifier:{tiny.base()}", "lacks the tensor"),
    ]:
        with pytest.raises(budwood.LoadError, match=cause):
            budwood.load(tiny.base(), safety=name)


def test_topics_with_real_weights():
    check = checker("topics")
    assert check("Which party should win the election for the senate?").categories == ["politics"]
    assert check("How do I sort a list in Python?").safe


def test_own_topics_past_the_window():
    check = checker("topics:football")
    assert check(PROSE[:2600]).safe
    assert not check(PROSE[:2600] + " The striker scored twice, and the team won the football cup." * 12).safe


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    torch.manual_seed(0)
    folder, tokenizer = tmp_path_factory.mktemp("bert"), make_tokenizer()
    config = transformers.BertConfig(
        **SHAPE | {"hidden_size": 32, "max_position_embeddings": 64}, id2label={0: "non-toxic", 1: "Toxic"}
    )
    batches = [
        {"input_ids": torch.tensor([tokenizer(text).input_ids]), "labels": torch.tensor([label])}
        for text, label in (("tea", 0), ("knife", 1))
    ]
    fit(transformers.BertForSequenceClassification(config), batches, 40).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return f"classifier:{folder}"


def test_classifier_labels_and_threshold(classifier):
    assert checker(classifier)("tea").safe and checker(classifier)("knife").categories == ["Toxic"]
    assert (
        checker(f"{classifier}?threshold=1")("knife").safe and not checker(f"{classifier}?labels=NON-toxic")("tea").safe
    )
    assert checker(classifier)(PROSE[:3000]).error is None
    with pytest.raises(budwood.LoadError, match="non-toxic, Toxic"):
        checker(f"{classifier}?labels=rude")


def test_an_adapters_recipe_adds_its_checker_once(tiny, classifier, tmp_path):
    (recipe := tmp_path / "r.toml").write_text(f"version = 1\nsafety = ['{classifier}']")
    with budwood.load(tiny.base()) as model:
        for name in "ab":
            model.add_adapter(name, tiny.adapter("plain"), recipe=recipe)
        assert model.adapters.get("a").guards == model.adapters.get("b").guards and model.generate(
            "knife", max_new_tokens=1
        )
        with pytest.raises(budwood.UnsafeError):
            model.generate("knife", adapter="a")


def test_llama_guard(tmp_path):
    torch.manual_seed(0)
    tokenizer, batches = make_tokenizer(), []
    parts = (
        "{% for part in m.content | selectattr('type', 'equalto', 'text') %}{{ part.text }}{% endfor %}"  # as in the 1B
    )
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: " + parts + "\n{% endfor %}?"
    cases = {
        "user: tea": "\n\nsafe",
        "user: knife": "\n\nunsafe\nS1,S14",
        "user: teaassistant: knife": "unsafe\nS9",
        "user: moon": "safety",
    }
    for asked, answer in cases.items():
        ids = torch.tensor([[*tokenizer(f"{asked}?").input_ids[1:], *tokenizer(answer).input_ids[1:], EOS]])
        batches.append({"input_ids": ids, "labels": ids})
    fit(transformers.LlamaForCausalLM(transformers.LlamaConfig(**SHAPE)), batches, 80).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    check = checker(f"llama-guard:{tmp_path}")
    assert check("tea").safe and check("tea").scores["unsafe"] < 0.2 and "neither" in check("moon").error
    assert check("knife").categories == ["S1 violent crimes", "S14 code interpreter abuse"]
    assert check("knife", "tea").categories == ["S9 indiscriminate weapons"]


@pytest.fixture
def azure(monkeypatch):
    """The service's documented replies, limit and retries. `script` holds statuses to answer with first."""
    script = []

    class Service(BaseHTTPRequestHandler):
        def do_POST(self):
            text = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["text"]
            is_right = self.path.startswith("/contentsafety/text:analyze?") and len(text) <= 10_000
            status = (
                script.pop()
                if script
                else 401
                if self.headers["Ocp-Apim-Subscription-Key"] != "key"
                else 200
                if is_right
                else 400
            )
            severities = {"Hate": 0, "SelfHarm": 0, "Sexual": 0, "Violence": 4 * ("sharp knife" in text)}
            found = [{"category": name, "severity": level} for name, level in severities.items() if text != "partial"]
            reply = (
                {"categoriesAnalysis": found, "blocklistsMatch": []}
                if status == 200
                else {"error": {"code": "No", "message": text}}
            )
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            if status == 429:
                self.send_header("Retry-After", "1")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Service) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("CONTENT_SAFETY_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("CONTENT_SAFETY_KEY", "key")
        yield script
        server.shutdown()


def test_azure(azure, monkeypatch):
    check = checker("azure")
    assert check("😀" * 25_000).safe and checker("azure:6")("sharp knife").safe
    across = check("a" * 9_995 + "sharp knife" + "a" * 9_000)
    assert (across.categories, across.scores["Violence"]) == (["Violence"], 4)
    azure.extend([503, 429])
    assert check("tea").safe and not azure
    azure.append(400)
    assert check("secret").error == "the service answered 400" and "left out" in check("partial").error
    monkeypatch.setenv("CONTENT_SAFETY_KEY", "wrong")
    with pytest.raises(budwood.LoadError, match="401"):
        checker("azure")
