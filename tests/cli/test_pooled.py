"""`run`, `batch`, `check` and `eval` on classifiers, reward models and embedding models."""

import csv
import json

import numpy as np
import pytest
from scipy.stats import pearsonr
from sklearn import metrics
from support.edits import edit_tensors
from support.readouts import served_adapters, write_recipe
from support.real import PROSE
from typer.testing import CliRunner

import budwood
from budwood.cli.main import app

WORDS = PROSE.split()
TEXTS = [" ".join(WORDS[start : start + 6]) for start in range(0, 240, 12)]
LABELS = ["safe", "spam", "scam"]


@pytest.fixture(scope="module")
def adapters(tiny):
    return served_adapters(tiny)


def command(*arguments, status=0):
    done = CliRunner().invoke(app, [*map(str, arguments), "--quantize", "none"], catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done.stdout


def jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def scores_of(model, rows):
    evaluation = budwood.evaluate(model, rows, quantize="none")
    assert not evaluation.failed_rows and "<table" in evaluation.as_html()
    return evaluation.finetune.scores


def test_run(kinds, adapters):
    found = kinds.classify("Hi", adapter="spam")
    assert command("run", adapters["spam"], "Hi").startswith(f"{found.label}\t{found.scores[found.label]:.4f}")
    assert json.loads(command("run", adapters["spam"], "Hi", "--json"))["logits"] == found.logits
    vector = json.loads(command("run", adapters["search"], "Hi", "--dimensions", 4))
    assert vector == kinds.embed("Hi", adapter="search", dimensions=4).tolist()


def test_a_batch_of_every_kind_resumes(tiny, kinds, adapters, tmp_path):
    rows = [{"text": "Hi", "label": "mine", "adapter": name} for name in ("spam", "search", "writer*0.5")]
    rows.append({"prompt": "Hi", "response": "Ho", "adapter": "reward"})
    options = [f"--adapter={name}={path}" for name, path in adapters.items()] + ["--max-new-tokens=2"]
    for name in ("out.jsonl", "out.csv"):
        arguments = "batch", tiny.base(), jsonl(tmp_path / "in.jsonl", rows), tmp_path / name, *options
        command(*arguments)
        written = (tmp_path / name).read_bytes()
        command(*arguments)
        assert (tmp_path / name).read_bytes() == written
    spam, search, writer, reward = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert (spam["input_label"], spam["scores"]) == ("mine", kinds.classify("Hi", adapter="spam").scores)
    assert search["embedding"] == kinds.embed("Hi", adapter="search").tolist() and "generated_text" in writer
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]
    assert reward["logits"] == kinds.classify(chat, adapter="reward").logits
    assert next(csv.DictReader(written.decode("utf-8-sig").splitlines()))["label"] == spam["label"]

    source = jsonl(tmp_path / "in.jsonl", [{"text": "Hi", "label": "mine"}])
    command("batch", tiny.base(), source, tmp_path / "written.jsonl", "--max-new-tokens=2")
    assert json.loads((tmp_path / "written.jsonl").read_text())["label"] == "mine"
    with pytest.raises(budwood.BudwoodError, match="--temperature does not apply"):
        command("batch", adapters["spam"], source, tmp_path / "never.jsonl", "--temperature=1")


def test_eval_of_labels_is_scikit_learns(tiny, kinds, adapters, tmp_path):
    truths = [place % 3 for place in range(len(TEXTS))]
    spellings = [(truth, LABELS[truth].upper(), str(truth))[place // 7] for place, truth in enumerate(truths)]
    logits = np.array([found.logits for found in kinds.classify_many(TEXTS, adapter="spam")])
    chances = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    expected = {
        "accuracy": metrics.accuracy_score(truths, logits.argmax(1)),
        "macro_f1": metrics.f1_score(truths, logits.argmax(1), average="macro"),
        "loss": metrics.log_loss(truths, chances),
    }
    rows = [{"sentence": text, "label": label} for text, label in zip(TEXTS, spellings, strict=True)]
    assert scores_of(adapters["spam"], rows) == pytest.approx(expected)
    assert "accuracy" in command("eval", adapters["spam"], jsonl(tmp_path / "rows.jsonl", rows))

    several = tiny.copy(adapters["spam"], tmp_path / "several")
    write_recipe(several, f"labels = {json.dumps(LABELS)}", 'problem_type = "multi_label_classification"')
    applying = np.random.default_rng(0).integers(0, 2, logits.shape)
    applying[:, 0] |= ~applying.any(axis=1)
    cells = [row.tolist() if place % 2 else ", ".join(np.array(LABELS)[row > 0]) for place, row in enumerate(applying)]
    scores = scores_of(several, [{"text": text, "labels": cell} for text, cell in zip(TEXTS, cells, strict=True)])
    assert scores["micro_f1"] == pytest.approx(metrics.f1_score(applying, logits >= 0, average="micro"))


def test_eval_of_rewards_and_values(kinds, adapters):
    def reward(given):
        return kinds.classify(given, adapter="reward").logits[0]

    def answered(answer):
        return reward([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": answer}])

    pairs = list(zip(TEXTS, reversed(TEXTS[1:]), strict=False))[:9]
    scores = scores_of(adapters["reward"], [{"prompt": "Hi", "chosen": a, "rejected": b} for a, b in pairs])
    assert scores["preference_accuracy"] == pytest.approx(np.mean([answered(a) > answered(b) for a, b in pairs]))
    values, rewards = np.linspace(0, 2, len(TEXTS)), list(map(reward, TEXTS))
    scores = scores_of(adapters["reward"], [{"text": a, "score": b} for a, b in zip(TEXTS, values, strict=True)])
    expected = {"loss": metrics.mean_squared_error(values, rewards), "pearson": pearsonr(values, rewards).statistic}
    assert scores == pytest.approx(expected)


def test_eval_of_embeddings_has_a_base(kinds, adapters):
    queries = [text[-12:] for text in TEXTS]
    cosines = kinds.embed(queries, adapter="search") @ kinds.embed(TEXTS, adapter="search").T
    rows = [{"anchor": query, "positive": text} for query, text in zip(queries, TEXTS, strict=True)]
    evaluation = budwood.evaluate(adapters["search"], rows, quantize="none")
    expected = metrics.label_ranking_average_precision_score(np.eye(len(TEXTS)), cosines)
    assert evaluation.finetune.scores["mrr"] == pytest.approx(expected) != evaluation.base.scores["mrr"]
    scores = scores_of(adapters["search"], [row | {"score": place} for place, row in enumerate(rows)])
    assert scores["pearson"] == pytest.approx(pearsonr(range(len(rows)), cosines.diagonal()).statistic, abs=1e-4)


@pytest.mark.parametrize("second", ["sentence2", "Passage"])
def test_a_classifier_never_labels_half_of_a_pair(tiny, kinds, adapters, tmp_path, second):
    source = jsonl(tmp_path / "in.jsonl", [{"sentence1": "Hi", second: "Ho", "label": 0}])
    with pytest.raises(budwood.BudwoodError, match=f"second text in '{second}'"):
        budwood.evaluate(adapters["spam"], source, quantize="none")

    def logits(model, *options):
        command("batch", model, source, out := tmp_path / f"{model.name}.jsonl", *options)
        return json.loads(out.read_text())["logits"]

    assert logits(adapters["spam"], "--column=positive=") == kinds.classify("Hi", adapter="spam").logits
    joined = tiny.copy(adapters["spam"], tmp_path / "joined")
    write_recipe(joined, "[prompt]", f'template = "{{{{ sentence1 }}}} / {{{{ {second} }}}}"')
    assert logits(joined) == kinds.classify("Hi / Ho", adapter="spam").logits


def test_a_missing_input_lists_the_columns_of_embeddings(adapters):
    with pytest.raises(budwood.BudwoodError, match=r"needs a column named .* sentence1 or anchor\."):
        budwood.evaluate(adapters["search"], [{"first": "Hi", "positive": "Ho"}], quantize="none")


@pytest.mark.parametrize(("name", "second"), [("search", "sentence2"), ("reward", "note")])
def test_scores_as_a_spreadsheet_saves_them(adapters, tmp_path, name, second):
    def evaluated(*cells):
        rows = [f"{text[:9]};{text[-9:]};{cell}" for text, cell in zip(TEXTS, cells, strict=False)]
        (path := tmp_path / "rows.csv").write_text("\n".join([f"sentence1;{second};score", *rows]))
        return budwood.evaluate(adapters[name], path, quantize="none").finetune.scores

    assert evaluated("0,9", "0,125", "-2,5", "1") == evaluated("0.9", "0.125", "-2.5", "1")
    assert "pearson" in evaluated("n/a", "0.1", "0.5", "0.2")  # one bad cell does not make it another kind of data
    with pytest.raises(budwood.BudwoodError, match="'3,800', whose comma"):
        evaluated("3,800", "4,250")


def test_check(tiny, kinds, adapters, tmp_path):
    def check(model, *arguments, status=0):
        done = CliRunner().invoke(app, ["check", str(model), *map(str, arguments)], catch_exceptions=False)
        assert done.exit_code == status, done.output
        return done.stdout

    given = [LABELS.index(found.label) for found in kinds.classify_many(TEXTS, adapter="spam")]
    right, wrong = (
        [{"text": a, "label": (b + shift) % 3} for a, b in zip(TEXTS, given, strict=True)] for shift in (0, 1)
    )
    report = json.loads(check(adapters["spam"], "--json", "--data", jsonl(tmp_path / "right.jsonl", right)))
    assert report["readout"]["labels"] == LABELS and report["pooled_scores"]["none"]["scores"]["accuracy"] == 1
    assert "no better than guessing" in check(
        adapters["spam"], "--data", jsonl(tmp_path / "wrong.jsonl", wrong), status=1
    )
    assert "128 dimensions, pooled by mean" in check(adapters["search"])
    dead = tiny.copy(adapters["search"], tmp_path / "dead")
    edit_tensors(dead / "adapter_model.safetensors", lambda held: [held[n].fill(0) for n in held if "lora_B" in n])
    assert "is dead" in check(dead, status=1)
