import json
from pathlib import Path

import pytest
from support.commands import assert_refused, budwood
from support.real import PIRATE, chat

from budwood.cli.rows import read_rows
from budwood.errors import BudwoodError

CLEAN = 'id,prompt,adapter\n1,"é, two\nlines",one\n2,b,\n'
SAVED = {
    "excel.CSV": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "semicolons.csv": 'sep=;\n\nID ;Prompt;Adapter;\n1;"é, two\nlines";one;\n;;;\n2;b\n\n',
    "spaces.csv": 'id, prompt, adapter\n1, "é, two\nlines", one\n2, b, ',
    "tabs.txt": 'id\tprompt\tadapter\r1\t"é, two\rlines"\tone\r2\tb\t',
    "lines.jsonl": '\ufeff{"id": "1", "prompt": "é, two\\nlines", "adapter": "one"}\r\n\r\n'
    '{"id": "2", "prompt": "b", "adapter": ""}',
}


@pytest.fixture
def run(tiny, tmp_path):
    def run(text, *more, name="in.jsonl"):
        (tmp_path / name).write_text(text)
        options = ["--quantize", "none", "--max-new-tokens", 6, "--adapter", f"one={tiny.adapter('plain')}"]
        return budwood("batch", tiny.base(), tmp_path / name, run.out, *options, *more)

    run.out = tmp_path / "out.jsonl"
    run.lines = lambda: [json.loads(line) for line in run.out.read_bytes().splitlines()]
    return run


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name].encode())
    rows = [[row.columns[key] for key in ("id", "prompt", "adapter")] for row in read_rows(tmp_path / name)]
    assert rows == [["1", "é, two\nlines", "one"], ["2", "b", ""]]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (CLEAN.encode("cp1252"), "UTF-8"),
        (CLEAN.encode("utf-16-le"), "UTF-8"),
        (b'a\n"b\nc', "quote"),
        (b"a,a\n1,2", "two columns"),
    ],
)
def test_ambiguous_files(tmp_path, data, cause):
    (tmp_path / "in.csv").write_bytes(data)
    with pytest.raises(BudwoodError, match=cause):
        list(read_rows(tmp_path / "in.csv"))


def test_order_columns_adapters_and_bad_rows(model, run):
    assert run(CLEAN + "3,c,nobody\n4,,\n5,d,,extra\n", name="in.csv").returncode == 0
    lines = run.lines()
    assert [line["id"] for line in lines] == list("12345")
    expected = model.generate_many([chat("é, two\nlines"), chat("b")], adapter=["one", None], max_new_tokens=6)
    assert [line["generated_text"] for line in lines[:2]] == [result.text for result in expected]
    assert all(
        cause in line["error"] for cause, line in zip(["nobody", "no input", "more cells"], lines[2:], strict=True)
    )


def test_fields_and_clashing_columns(run):
    run('{"Instruction": "Add.", "error": "mine"}\n{oops\n{"instruction": "\\ud800"}', "--recipe", "alpaca")
    first, second, third = run.lines()
    assert (first["input_error"], "error" in first, "generated_text" in first) == ("mine", False, True)
    assert "Line 2 is not JSON" in second["error"] and "surrogate" in third["error"]


def test_resuming_loses_and_repeats_nothing(run):
    text = "".join(json.dumps({"prompt": f"p{index}"}) + "\n" for index in range(300))
    run(text)
    whole = run.out.read_bytes()
    for cut in (3, whole.index(b"\n") + 1, len(whole) // 2, len(whole) - 1, len(whole)):
        run.out.write_bytes(whole[:cut])
        assert run(text).returncode == 0 and run.out.read_bytes() == whole
    assert_refused(run(text, "--seed", 1), "not from this input")
    assert_refused(run(text.replace("p7", "q7")), "line 8")
    assert run.out.read_bytes() == whole


@pytest.mark.parametrize("content", [b"my notes", b'{"a": 1}\n', b"\n"])
def test_an_unrelated_file_is_left_alone(run, content):
    run.out.write_bytes(content)
    assert_refused(run('{"prompt": "a"}'), "Name another file")
    assert run.out.read_bytes() == content


def test_output_of_format_version_1_resumes(tmp_path):
    stored = (Path(__file__).parent / "version-1.jsonl").read_text()
    (tmp_path / "in.csv").write_text("id,instruction\n1,Name a fruit.\n2,Name a fish.\n")
    (tmp_path / "out.jsonl").write_text(stored)
    done = budwood(
        "batch", PIRATE, tmp_path / "in.csv", tmp_path / "out.jsonl", "--recipe", "alpaca", "--max-new-tokens", 4
    )
    assert done.returncode == 0, done.stderr
    assert json.loads((tmp_path / "out.jsonl").read_text().removeprefix(stored))["id"] == "2"


def test_no_input_column(run):
    assert_refused(run('{"question": "a"}'), "It has: question")
    assert not run.out.exists()
