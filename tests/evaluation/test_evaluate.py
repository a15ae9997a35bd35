import gc
import json
import shutil
import weakref
from html.parser import HTMLParser

import pytest
import torch
from safetensors.numpy import load_file, save_file
from support import oracle
from support.layouts import LAYOUTS, SUFFIXES, TOOLS, assistant, call, save, user
from support.tiny import END_OF_TURN, EOS, make_tokenizer

import budwood
from budwood.cli.main import app
from budwood.errors import BudwoodError
from budwood.evaluation.candidates import Candidate

QUESTIONS = [f"Name this.\n\n{word}" for word in ("objects", "a type", "the value", "code", "names", "a block", "it")]
KINDS = {"checkpoint-2": "plain", "checkpoint-10": "dora", "checkpoint-100": "rslora"}
QUICK = {"quantize": "none", "threads": 1, "max_new_tokens": 4}
PAIRS = [(question, f"the value of {index}") for index, question in enumerate(QUESTIONS)]
ROWS = [{"prompt": question, "completion": answer} for question, answer in PAIRS]


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    """A trainer's output folder, whose final weights are its last checkpoint's."""
    folder = tiny.copy(tiny.adapter("rslora"), tmp_path_factory.mktemp("trained") / "run")
    for name, kind in KINDS.items():
        tiny.copy(tiny.adapter(kind), folder / name)
    return folder


@pytest.fixture(scope="module")
def learnt(model):
    """Rows whose references are the answers of checkpoint-10."""
    results = model.generate_many([[user(one)] for one in QUESTIONS], adapter="two", max_new_tokens=4)
    return [{"prompt": one, "completion": result.text} for one, result in zip(QUESTIONS, results, strict=True)]


def by_name(evaluation):
    return {candidate.name: candidate for candidate in evaluation.candidates}


def logprob(reference, prompt, answer):
    rows = torch.tensor(oracle.logits(reference, prompt + answer))[len(prompt) - 1 : -1]
    return rows.log_softmax(-1)[range(len(answer)), answer].sum().item()


def prompt_ids(tokenizer, question):
    return tokenizer.apply_chat_template([user(question)], add_generation_prompt=True)["input_ids"]


def test_losses_answers_and_preferences_are_pefts(tiny, run):
    rows = [LAYOUTS["preferences"](*pair) | {"rejected": "a name of the type"} for pair in PAIRS]
    evaluation = budwood.evaluate(run, rows, metric="loss", **QUICK)
    found = by_name(evaluation)
    assert list(found) == [*KINDS, "final", "base"] and found["final"].same_as == "checkpoint-100"
    tokenizer = make_tokenizer()
    prompts = [prompt_ids(tokenizer, question) for question in QUESTIONS]
    chosen, rejected = (
        [[*tokenizer.encode(row[key], add_special_tokens=False), END_OF_TURN] for row in rows]
        for key in ("chosen", "rejected")
    )
    losses = {}
    margins = {}
    for name in ("base", *KINDS):
        reference = oracle.reference(tiny.base(), run / name if name in KINDS else None)
        good, bad = (
            torch.tensor([logprob(reference, *pair) for pair in zip(prompts, answers, strict=True)])
            for answers in (chosen, rejected)
        )
        losses[name] = -good.sum().item() / sum(map(len, chosen))
        margins[name] = good - bad
        scores = found[name].scores
        assert scores["loss"] == pytest.approx(losses[name], rel=1e-4)
        assert scores["preference_accuracy"] == pytest.approx((margins[name] > 0).float().mean().item())
        rewarded = (margins[name] > margins["base"]).float().mean().item() if name in KINDS else 0.5
        assert scores["reward_accuracy"] == pytest.approx(rewarded)
        settings = {"max_new_tokens": 4, "do_sample": False, "eos_token_id": [EOS, END_OF_TURN]}
        answers = [oracle.generate(reference, prompt, **settings)[0] for prompt in prompts]
        assert found[name].answers == [tokenizer.decode(ids, skip_special_tokens=True).strip() for ids in answers]
        assert found[name].cut_answers == sum(ids[-1] not in (EOS, END_OF_TURN) for ids in answers)
    assert evaluation.best == min(losses, key=losses.get)


def test_every_layout_gives_the_same_scores(run, tmp_path):
    outcomes = set()
    for index, layout in enumerate(LAYOUTS.values()):
        data = save(tmp_path / f"{index}{SUFFIXES[index % 4]}", [layout(*pair) for pair in PAIRS[:3]])
        own = budwood.evaluate(run / "checkpoint-2", data, **QUICK).candidates[0]
        outcomes.add((own.scores["loss"], own.scores["exact_match"], *own.answers))
    assert len(outcomes) == 1


def test_tool_calls_whole_texts_and_recipes_are_scored_as_they_are_trained(tiny, model):
    tokenizer = make_tokenizer()
    reference = oracle.reference(tiny.base())

    def assert_loss(row, prompt, answer, **options):
        [own] = budwood.evaluate(tiny.base(), [row], **QUICK, **options).candidates
        assert own.scores["loss"] == pytest.approx(-logprob(reference, prompt, answer) / len(answer), rel=1e-4)
        return own.scores

    prompt = model.prepare([user("Lima?")], tools=TOOLS).prompt.token_ids
    spelt = '<tool_call>\n{"name": "weather", "arguments": {"city": "Lima"}}\n</tool_call><|im_end|>'
    row = {"messages": [user("Lima?"), call(city="Lima")], "tools": TOOLS}
    assert assert_loss(row, prompt, tokenizer.encode(spelt, add_special_tokens=False))["tool_calls"] == 0

    first, *rest = tokenizer.encode("Objects have a type.")
    assert list(assert_loss({"text": "Objects have a type."}, [first], rest)) == ["loss"]

    prompt = tokenizer.encode("Objects have")
    answer = [*tokenizer.encode("Objects have a type.")[len(prompt) :], EOS]
    assert_loss({"prompt": "Objects have", "completion": " a type."}, prompt, answer, raw=True)


def test_a_reference_that_is_a_call_can_be_matched(tiny):
    spelt = '<tool_call>{"name": "weather", "arguments": {"city": "Lima"}}</tool_call>'
    rows = [{"messages": [user("Lima?"), call(city=city)], "tools": TOOLS} for city in ("Lima", "Rome")]
    rows.append({"messages": [user("Lima?"), call(city="Lima")]})
    [own] = budwood.evaluate(tiny.base(), rows, quantize="none", threads=1, choice=[spelt]).candidates
    assert (own.scores["tool_calls"], own.scores["tool_names"]) == (2 / 3, 1)


def test_failures_are_reported_and_never_scored(run, learnt, tmp_path):
    folder = shutil.copytree(run, tmp_path / "run")
    (folder / "checkpoint-1").mkdir()
    weights = folder / "checkpoint-2" / "adapter_model.safetensors"
    save_file({name: values * 1e30 for name, values in load_file(weights).items()}, weights)
    bad_rows = [{"prompt": "a"}, {"prompt": "a", "completion": "x " * 2000}]
    evaluation = budwood.evaluate(folder, [*bad_rows, *learnt], **QUICK)
    found = by_name(evaluation)
    assert "neither config.json" in found["checkpoint-1"].error and found["checkpoint-2"].error
    assert not found["checkpoint-2"].scores and found["checkpoint-2"].as_json()["exact_match"] is None
    assert [row.place for row in evaluation.failed_rows] == ["Row 1", "Row 2"]
    assert (evaluation.best, found["checkpoint-10"].scores["exact_match"]) == ("checkpoint-10", 1)
    assert "Rows that failed: 2" in evaluation.as_html()


def test_whole_models_formats_and_more_adapters(tiny, tmp_path):
    tiny.copy(tiny.base("llama/tied"), tmp_path / "checkpoint-5")
    wholes = budwood.evaluate(tmp_path, ROWS[:2], base=tiny.base(), **QUICK | {"quantize": "none, 4bit"})
    listed = [(one.name, one.quantize) for one in wholes.candidates]
    assert listed == [(name, kind) for kind in ("none", "nf4") for name in ("checkpoint-5", "base")]
    assert len({one.scores["loss"] for one in wholes.candidates}) == 4
    added = by_name(budwood.evaluate(tiny.base(), ROWS[:2], adapters={"one": tiny.adapter("plain")}, **QUICK))
    assert list(added) == ["one", "base"] and added["base"].scores == wholes.candidates[1].scores


def test_only_a_few_checkpoints_are_held_at_once(tiny, tmp_path, monkeypatch):
    for step in range(1, 17):
        config = tiny.copy(tiny.adapter("plain"), tmp_path / f"checkpoint-{step}") / "adapter_config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": step}))
    attach = Candidate.attach_to
    alive = weakref.WeakSet()
    counts = []

    def counting(candidate, model):
        finetune = attach(candidate, model)
        alive.add(finetune.adapter)
        counts.append(len(alive))
        return finetune

    monkeypatch.setattr(Candidate, "attach_to", counting)
    gc.disable()  # they must go by themselves
    try:
        budwood.evaluate(tmp_path, ROWS[:2], **QUICK)
    finally:
        gc.enable()
    assert len(counts) == 16 and max(counts) <= 7


@pytest.fixture
def command(run, learnt, tmp_path, capsys):
    def command(*more, rows=learnt):
        options = ["--quantize", "none", "--threads", 1, "--max-new-tokens", 4]
        arguments = ["eval", run, save(tmp_path / "data.jsonl", rows), *options, *more]
        app(list(map(str, arguments)), standalone_mode=False)
        return capsys.readouterr().out

    return command


def test_the_table_the_json_and_the_gate(command, capsys):
    table = command("--metric", "exact_match", "--fail-under", 1)
    assert "Best: checkpoint-10, with exact match 100.0% on 7 rows.\nIt is better than the base" in table
    assert "It fixed 7 rows and broke 0." in table and "Fixed, 3 of 7:" in table
    with pytest.raises(BudwoodError, match=r"worse than 0\.5"):
        command("--json", "--fail-under", 0.5, rows=ROWS)
    found = json.loads(capsys.readouterr().out)
    assert found["best"] in [one["name"] for one in found["candidates"]]
    assert all(one["quantize"] == "none" and one["exact_match"] == 0 < one["loss"] for one in found["candidates"])


def test_the_users_scorer_ranks(command, learnt, tmp_path):
    (tmp_path / "mine.py").write_text("def accuracy(answer, reference, row):\n    return answer == row['want'].strip()")
    rows = [{"text": row["prompt"], "want": row["completion"]} for row in learnt] + [{"text": "a"}]
    found = json.loads(command("--json", "--scorer", f"{tmp_path}/mine.py:accuracy", rows=rows))
    assert (found["best"], found["metric"], found["candidates"][1]["accuracy"]) == ("checkpoint-10", "accuracy", 1)
    assert "The scorer raised KeyError" in found["failed_rows"][0]["error"]


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (["--report", "data.jsonl"], "must end in .html"),
        (["--report", "missing/r.html"], "Cannot write"),
        (["--scorer", "missing.py:f"], "Cannot import"),
        (["--metric", "bleu"], "no score 'bleu'"),
        (["--adapter", "final=x"], "already names"),
        (["--quantize", "int8,int3"], "int3"),
        (["--limit", 0], "limit must be"),
    ],
)
def test_refusals(command, more, cause):
    with pytest.raises(BudwoodError, match=cause):
        command(*more)


def test_the_page_is_self_contained_and_escapes_all_text(command, tiny, tmp_path):
    markup = '<img src="x"><script>1</script>\x1b[2J'
    rows = [{"messages": [user(markup), assistant(markup)], markup: 1, "label": markup}, {"text": "a", "label": markup}]
    table = command("--report", tmp_path / "r.html", "--adapter", f"<img>={tiny.adapter('subset')}", rows=rows)
    tags = []
    texts = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.extend([tag, *dict(attributes)])
    parser.handle_data = texts.append
    parser.feed((tmp_path / "r.html").read_text())
    assert not {"img", "script", "src", "href", "link"} & set(tags) and tags.count("polyline") == 2
    assert markup in texts and "<img>" in texts and "\x1b" not in table
