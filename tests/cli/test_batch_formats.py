"""What `batch` gives the model for each layout, and its output as CSV and in OpenAI's format."""

import csv
import json
import logging

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from support.layouts import LAYOUTS, TOOLS, save, user

from budwood.cli.batch import lines, runner
from budwood.cli.batch.ids import RowIds
from budwood.cli.main import app
from budwood.errors import BudwoodError

QUESTION = "Name the capital of this country.\n\nPeru"


@pytest.fixture
def run(model, tmp_path, monkeypatch):
    """On the loaded model, which it leaves open."""
    monkeypatch.setattr("budwood.cli.batch.command.open_model", lambda *_: model)
    monkeypatch.setattr(model, "close", lambda: None)

    def run(rows, *more, out="out.jsonl"):
        source = save(tmp_path / "in.jsonl", rows) if isinstance(rows, list) else rows
        app(list(map(str, ["batch", "x", source, tmp_path / out, "--max-new-tokens", 6, *more])), standalone_mode=False)
        with (tmp_path / out).open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file) if out == "out.csv" else map(json.loads, file))

    return run


def test_the_model_gets_the_whole_prompt_and_never_the_reference(model, run):
    answers = {line["generated_text"] for line in run([layout(QUESTION, "Lima") for layout in LAYOUTS.values()])}
    assert answers == {model.generate([user(QUESTION)], max_new_tokens=6).text}


def test_overrides_and_tools_shape_the_prompt_and_the_id(model, run):
    rows = [{"ticket": "a", "text": "b", "tools": TOOLS}]
    [line] = run(rows, "--column", "input=ticket", "--system", "Be brief.")
    chat = [{"role": "system", "content": "Be brief."}, user("a")]
    assert line["generated_text"] == model.generate(chat, tools=TOOLS, max_new_tokens=6).text
    for fewer in (["--column", "input=ticket"], ["--system", "Be brief."]):
        with pytest.raises(BudwoodError, match="not from this input"):
            run(rows, *fewer)


def test_older_lines_are_kept_and_those_that_were_misread_are_named(run, monkeypatch, caplog):
    rows = [{"prompt": "a"}, LAYOUTS["messages"]("a", "b"), {"instruction": "a", "input": "b"}]
    of_finished = RowIds.of_finished
    with monkeypatch.context() as patch:
        patch.setattr(runner, "FORMAT_VERSION", 2)
        patch.setattr(RowIds, "of_finished", lambda *given: of_finished(*given, version=2))
        old = run(rows)
    with caplog.at_level(logging.WARNING):
        assert run(rows) == old
    assert "2 finished lines, from line 2 on" in caplog.text
    with pytest.raises(BudwoodError, match="not from this input"):
        run(rows, "--system", "Be brief.")


def test_a_huge_number_stays_json(run, tmp_path):
    (tmp_path / "big.jsonl").write_text('{"prompt": "Infinity \\" Infinity", "sizes": [1e999, -1e999]}')
    run(tmp_path / "big.jsonl")
    line = json.loads((tmp_path / "out.jsonl").read_text(), parse_constant=pytest.fail)
    assert (line["prompt"], line["sizes"]) == ('Infinity " Infinity', [1e999, -1e999])


CELLS = [
    {"prompt": 'é, "two"\nlines', "=note": "=1+1", "error": -5},
    {"prompt": "@b", "adapter": "late", "=note": ["x"]},
    {"prompt": "c"},
]


def test_csv_holds_text_and_resumes_from_any_cut(run, tmp_path):
    first, second, third = run(CELLS, out="out.csv")
    assert (first["prompt"], first["'=note"], first["input_error"]) == (CELLS[0]["prompt"], "'=1+1", "-5")
    assert (second["prompt"], second["'=note"]) == ("'@b", '["x"]') and "no adapter 'late'" in second["error"]
    assert third["generated_text"].removeprefix("'") == run(CELLS)[2]["generated_text"]
    out = tmp_path / "out.csv"
    whole = out.read_bytes()
    accent = whole.index("é".encode())
    for cut in (2, 20, accent - 1, accent + 1, whole.index(b"lines"), whole.index(b'"v3'), len(whole) - 5):
        out.write_bytes(whole[:cut])
        run(CELLS, out="out.csv")
        assert out.read_bytes() == whole


def test_csv_that_a_spreadsheet_saved_keeps_its_owners_notes(run, tmp_path):
    rows = [row | {"mine": "checked"} for row in run(CELLS, out="out.csv")]
    with (tmp_path / "saved.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], delimiter=";")
        writer.writeheader()
        writer.writerows(rows)
    out = (tmp_path / "saved.csv").replace(tmp_path / "out.csv")
    run([CELLS[0], CELLS[1] | {"adapter": "one"}, CELLS[2], {"prompt": "d"}], out="out.csv")
    with out.open(newline="") as file:
        after = list(csv.DictReader(file, delimiter=";"))
    assert after[::2] == rows[::2] and [row["error"] for row in after] == [""] * 4


@pytest.mark.parametrize("content", ["a,b\n1,2\n", '"my notes', "prompt,budwood\na,mine\n"])
def test_an_unrelated_csv_is_left_alone(run, tmp_path, content):
    (tmp_path / "out.csv").write_text(content)
    with pytest.raises(BudwoodError, match="Name another file"):
        run(CELLS, out="out.csv")
    assert (tmp_path / "out.csv").read_text() == content


def test_json_lines_that_were_named_csv_go_on(run, tmp_path):
    first = run(CELLS[:1])
    (tmp_path / "out.jsonl").rename(tmp_path / "old.csv")
    assert run(CELLS, out="old.csv")[:1] == first


def test_openai_batch_files(model, run):
    def request(custom_id, url="/v1/chat/completions", **body):
        return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}

    rows = [
        request("chat", model="one", messages=[user("a")], max_tokens=3),
        request("text", "/v1/completions", prompt=["a", "b"]),
        request("unknown", model="late", messages=[user("a")]),
        request("other", "/v1/images/generations"),
        request("newer", "/v1/responses", input="a"),
    ]
    first = run(rows)
    assert [line["custom_id"] for line in first] == ["chat", "text", "unknown", "other", "newer"]
    assert [line["response"]["status_code"] for line in first] == [200, 200, 404, 400, 200]
    assert [lines.failure_of(line) is None for line in first] == [True, True, False, False, True]
    chat = ChatCompletion.model_validate(first[0]["response"]["body"])
    assert chat.choices[0].message.content == model.generate([user("a")], adapter="one", max_new_tokens=3).text
    text = Completion.model_validate(first[1]["response"]["body"])
    assert text.choices[1].text == model.generate("b", max_new_tokens=6).text
    assert first[4]["response"]["body"]["usage"]["output_tokens"] == 6

    rows[2]["body"]["model"] = "two"
    second = run(rows)
    assert second[:2] == first[:2] and second[2]["error"] is None
    with pytest.raises(BudwoodError, match="repeats the custom_id"):
        run(rows * 2)
    with pytest.raises(BudwoodError, match="answers are JSON Lines"):
        run(rows, out="out.csv")
