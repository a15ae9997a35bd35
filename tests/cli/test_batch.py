import fcntl
import json
import os
import shutil
from pathlib import Path

import pytest
from support.commands import assert_refused, budwood
from support.real import PIRATE, TRIAGE, chat

from budwood import Model
from budwood.cli.main import app
from budwood.data.files import read_rows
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
    rows = [[row.get(key) for key in ("id", "prompt", "adapter")] for row in read_rows(tmp_path / name)]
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


@pytest.mark.parametrize("content", [b"my notes", b'{"a": 1}\n', b'{"error": "mine"}\n', b"[1]\n"])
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
    assert_refused(run('{"ticket": "a"}'), "It has: 'ticket'")
    assert not run.out.exists()


MIXED = (
    "id,prompt,adapter\n1,What is tea?,\n2,Où est le café?,late\n3,I was charged twice.,triage\n4,,\n5,Name a fish.,\n"
)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_stored_output_keeps_its_finished_lines_and_retries_the_rest(tmp_path, version):
    """Each sample was written by the first budwood of its format, when there was no adapter `late`."""
    stored = (Path(__file__).parent / f"version-{version}-mixed.jsonl").read_bytes()
    source, target = tmp_path / "in.csv", tmp_path / "out.jsonl"
    source.write_text(MIXED + "6,Name a bird.,\n")
    target.write_bytes(stored)
    adapters = ["--adapter", f"triage={TRIAGE}", "--adapter", f"late={PIRATE}"]
    options = ["--max-new-tokens", 4, "--temperature", 0.5, "--seed", 1, "--stop", "END", "--logit-bias", '{"5": -1}']
    done = budwood("batch", PIRATE, source, target, *adapters, *options)
    assert done.returncode == 0, done.stderr
    lines = target.read_bytes().splitlines()
    assert lines[::2] == stored.splitlines()[::2]
    retried, failed, new = map(json.loads, lines[1::2])
    assert [line["budwood"]["version"] for line in (retried, failed, new)] == [3, 3, 3]
    assert retried["generated_text"] and "error" not in retried
    assert "no input" in failed["error"] and new["id"] == "6"


def test_the_status_and_the_log_tell_of_failures(run):
    some = run('{"prompt": "a"}\n{"prompt": ""}\n{"prompt": ""}\n{"prompt": "b", "adapter": "nobody"}')
    assert some.returncode == 0 and "4, of which 3 failed" in some.stderr
    assert "2 failed like this: Line 2 has no input" in some.stderr and "1 failed like this: There is no" in some.stderr
    run.out.unlink()
    for _ in range(2):
        assert_refused(run('{"prompt": ""}\n{"prompt": "b", "adapter": "nobody"}'), "Every row failed")
        assert ["error" in line for line in run.lines()] == [True, True]


class Job:
    """A batch in this process, on copies of a base and an adapter. Its text is random, so a repeated row shows."""

    def __init__(self, tiny, folder):
        self.folder = folder
        self.source = folder / "in.jsonl"
        self.out = folder / "out.jsonl"
        self.base = tiny.copy(tiny.base(), folder / "base")
        self.adapter = tiny.copy(tiny.adapter("plain"), folder / "adapters" / "one")

    def write_rows(self, *adapters):
        rows = [{"prompt": f"é{index}", "adapter": name} for index, name in enumerate(adapters)]
        self.source.write_text("".join(json.dumps(row) + "\n" for row in rows))

    def add_adapter(self, name):
        shutil.copytree(self.adapter, self.adapter.with_name(name))

    def run(self, *more):
        options = ["--quantize", "none", "--max-new-tokens", 8, "--temperature", 5, "--ignore-eos"]
        arguments = ["batch", self.base, self.source, self.out, "--adapter-dir", self.adapter.parent, *options, *more]
        app(list(map(str, arguments)), standalone_mode=False)
        return self.out.read_bytes().splitlines()

    def assert_refused(self, cause, *more):
        before = self.out.read_bytes()
        with pytest.raises(BudwoodError, match=cause):
            self.run(*more)
        assert self.out.read_bytes() == before


@pytest.fixture
def job(tiny, tmp_path):
    return Job(tiny, tmp_path)


def update(path, **values):
    stored = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(stored | values))


def failures(lines):
    return ["error" in json.loads(line) for line in lines]


CHANGES = {
    "weights": lambda folder: [flip_last_weight(path) for path in folder.glob("*.safetensors")],
    "recipe": lambda folder: (folder / "budwood.toml").write_text("version = 1\n[generation]\ntop_k = 3"),
    "defaults": lambda folder: update(folder / "generation_config.json", repetition_penalty=1.5),
    "template": lambda folder: (folder / "chat_template.jinja").write_text("{{ messages[0].content }}"),
}


def flip_last_weight(path):
    content = bytearray(path.read_bytes())
    content[-4] ^= 1  # the lowest bit of a float32
    path.write_bytes(content)


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_adapter_or_base_is_refused_at_its_first_line(job, change):
    job.write_rows(None, "one")
    job.run()
    CHANGES[change](job.adapter)
    job.assert_refused("line 2 is not from")
    CHANGES[change](job.base)
    job.assert_refused("line 1 is not from")


def test_all_else_that_shapes_the_text_is_refused(job):
    job.write_rows("one")
    lines = job.run()
    job.assert_refused("line 1 is not from", "--quantize", "int8")
    job.assert_refused("line 1 is not from", "--safety", "none")
    for path, values in [
        (job.adapter / "adapter_config.json", {"lora_alpha": 99}),
        (job.base / "generation_config.json", {"repetition_penalty": 1.5}),  # the adapter inherits these three
        (job.base / "config.json", {"rms_norm_eps": 0.01}),
        (job.base / "tokenizer.json", {"normalizer": {"type": "Lowercase"}}),
    ]:
        original = path.read_bytes()
        update(path, **values)
        job.assert_refused("line 1 is not from")
        path.write_bytes(original)
    assert job.run() == lines
    shutil.rmtree(job.adapter)
    job.assert_refused("line 1 is from an adapter that cannot be used now .There is no adapter 'one'")


def test_what_leaves_the_text_alone_resumes(job, monkeypatch):
    job.write_rows(None, "one")
    lines = job.run()
    job.base = job.base.rename(job.folder / "moved")
    update(job.base / "generation_config.json")  # laid out anew
    job.add_adapter("unused")
    monkeypatch.setattr("budwood.checkpoints.description.version", lambda library: "99.0")
    assert job.run("--threads", 1, "--no-speculate") == lines


def test_an_adapter_that_changes_during_a_batch_is_not_mixed_in(job, monkeypatch):
    submit = Model.submit

    def submit_and_retrain(model, request):
        update(job.adapter / "adapter_config.json", lora_alpha=99)
        return submit(model, request)

    monkeypatch.setattr(Model, "submit", submit_and_retrain)
    job.write_rows("one", "one", None)
    lines = job.run()
    assert failures(lines) == [False, True, False] and b"changed during the batch" in lines[1]


def test_failed_rows_are_retried_once_mended(job):
    job.out.symlink_to(job.folder / "private.jsonl")
    job.write_rows("late", None, "misspelt", "one")
    first = job.run()
    job.out.chmod(0o600)
    job.add_adapter("late")
    job.write_rows("late", None, "one", "one", None)
    second = job.run()
    assert (failures(first), failures(second)) == ([True, False, True, False], [False] * 5)
    assert second[1::2] == first[1::2]
    assert [json.loads(line)["prompt"] for line in second] == [f"é{index}" for index in range(5)]
    assert job.out.is_symlink() and job.out.stat().st_mode & 0o777 == 0o600 and not list(job.folder.glob(".*"))
    assert job.run() == second


class Killed(BaseException):
    pass


@pytest.mark.parametrize("moment", ["in a line", "before the swap", "after the swap"])
def test_a_kill_among_retries_loses_nothing(job, monkeypatch, moment):
    job.write_rows("late", None, "late", "late")
    first = job.run()
    job.add_adapter("late")
    replace = Path.replace

    def die_at_swap(path, target):
        if target != job.out:
            return replace(path, target)
        if moment == "after the swap":
            replace(path, target)
        raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Path, "replace", die_at_swap)
        job.run()
    journal = job.folder / ".out.jsonl.retried"
    finished = [json.loads(line)["generated_text"] for line in journal.read_bytes().splitlines()]
    if moment == "in a line":
        os.truncate(journal, journal.stat().st_size - 9)
        finished.pop()
    lines = job.run()
    texts = [json.loads(lines[index])["generated_text"] for index in (0, 2, 3)]
    assert len(finished) >= 2 and texts[: len(finished)] == finished and lines[1] == first[1]
    assert job.run() == lines and not list(job.folder.glob(".*"))


RESAVED = {
    "BOM and CRLF": lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"),
    "no last newline": bytes.rstrip,
    "blank lines": lambda data: data.replace(b"\n", b"\n \n"),
    "sorted keys": lambda data: b"\n".join(
        json.dumps(json.loads(line), sort_keys=True, separators=(",", ":")).encode() for line in data.splitlines()
    ),
}


@pytest.mark.parametrize("way", RESAVED)
def test_output_that_was_opened_and_saved_resumes(job, way):
    job.write_rows(None, "late", None)
    job.run()
    job.out.write_bytes(RESAVED[way](job.out.read_bytes()))
    saved = [line for line in job.out.read_bytes().splitlines() if line.strip()]
    job.add_adapter("late")
    job.write_rows(None, "late", None, None)
    lines = job.run()
    assert failures(lines) == [False] * 4 and lines[::2] == saved[::2]


def test_only_the_last_line_may_be_cut_off(job):
    job.write_rows(None, None)
    first, second = job.run()
    job.out.write_bytes(first + b"\n" + second[:-9] + b"\n")  # an editor ended it
    assert failures(job.run()) == [False, False]
    for content, cause in [
        (first[:-9] + b"\n" + second, "line 1 is damaged"),
        (first + b"\r" + second, "line 1 is not one JSON object"),
        (first.replace("é".encode(), b"\xe9"), "not UTF-8"),
        (first.replace(b'"version": 3', b'"version": 4'), "newer budwood"),
        (b"\n".join([first, second, second]), "line 3 has no row"),
    ]:
        job.out.write_bytes(content)
        job.assert_refused(cause)


def test_one_batch_at_a_time(job):
    job.write_rows(None)
    with job.out.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        job.assert_refused("Another batch")
