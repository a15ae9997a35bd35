import json
import os
import pty
import resource
import signal
import subprocess
import sys

import pytest
from support.commands import assert_refused, budwood, command
from support.real import PIRATE, ROOT, chat

OPTIONS = ("--quantize", "none", "--max-new-tokens", 8)


def test_the_readmes_first_command_needs_no_pytorch():
    script = "import sys; sys.modules['torch'] = None; from budwood.cli.main import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", script, "run", PIRATE, "How do I boil an egg?"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert done.stdout.startswith("Arr") and "tokens/s" in done.stderr and "int8" in done.stderr


def test_argument_file_and_stdin_agree_with_python(tiny, model, tmp_path):
    (file := tmp_path / "p.txt").write_bytes("\ufeffé\r\nb\r\n".encode())
    expected, start = (
        model.generate(chat("é\nb"), adapter="one", max_new_tokens=8).text + "\n",
        ("run", tiny.adapter("plain"), *OPTIONS),
    )
    assert budwood(*start, "é\nb").stdout == budwood(*start, "--prompt-file", file).stdout == expected
    assert budwood(*start, stdin=file.read_bytes()).stdout == expected


def test_options_reach_the_engine(tiny, model):
    given = [
        "--raw",
        "--json",
        "--temperature",
        0.9,
        "--seed",
        4,
        "--bad-words",
        "e",
        "--bad-words",
        "t",
        "--logit-bias",
        '{"9": 3}',
    ]
    result = json.loads(budwood("run", tiny.base(), "a", *OPTIONS, *given).stdout)
    assert (
        result["text"]
        == model.generate("a", max_new_tokens=8, temperature=0.9, seed=4, bad_words=["e", "t"], logit_bias={9: 3}).text
    )
    result = json.loads(
        budwood("run", tiny.base(), "Add.", *OPTIONS, "--json", "--recipe", "alpaca", "--field", "input=1=2").stdout
    )
    assert "Add.\n\n### Input:\n1=2\n" in result["prompt"]


def test_terminal_chat_remembers(tiny):
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        command("run", tiny.base(), *OPTIONS, "--json"), stdin=theirs, stdout=subprocess.PIPE, text=True
    ) as process:
        os.write(ours, b"one\ntwo\n/clear\nthree\n\x04")
        first, second, third = (json.loads(line[line.index("{") :]) for line in process.stdout if "{" in line)
    assert second["messages"] == [*chat("one"), {"role": "assistant", "content": first["text"]}, *chat("two")]
    assert (third["messages"], process.returncode) == (chat("three"), 0)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([""], "empty"),
        ([], "empty"),
        (["word " * 2000], "room for 1023"),
        (["a", "--bad-words-ids", "[[700]]"], "token id 700"),
        (["a", "--top-p", "2"], "top_p must be"),
        (["a", "--quantize", "q4"], "no quantisation"),
        (["a", "--kv-memory", "1kB"], "one page"),
        (["a", "--recipe", "alpacca"], "Did you mean 'alpaca'"),
        (["--prompt-file", "absent.txt"], "Cannot read absent.txt"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input(tiny, arguments, cause):
    assert_refused(budwood("run", tiny.base(), *arguments), cause)


def test_bad_models(tiny, tmp_path):
    assert_refused(budwood("run", "./absent", "a"), "no folder ./absent")
    assert_refused(budwood("run", ROOT / "examples", "a"), "subfolders: pirate, triage")
    assert_refused(budwood("run", PIRATE, "a", "--base", tiny.base()), "does not fit")
    weights = tiny.copy(tiny.base(), tmp_path / "cut") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    assert_refused(budwood("run", weights.parent, "a"), "truncated")


def test_a_cache_that_cannot_be_written(tiny, tmp_path):
    (tmp_path / "file").touch()
    assert_refused(budwood("run", tiny.base(), "a", BUDWOOD_CACHE=str(tmp_path / "file" / "cache")), "BUDWOOD_CACHE")
    done = subprocess.run(
        command("run", tiny.base(), "a"),
        capture_output=True,
        text=True,
        check=False,
        env=os.environ | {"BUDWOOD_CACHE": str(tmp_path / "full")},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000)),
    )
    assert_refused(done, "Cannot write to the cache")
    assert not list(tmp_path.rglob("*.partial"))


def test_ctrl_c():
    with subprocess.Popen(
        command("run", PIRATE, "Go on.", "--ignore-eos"), stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        assert process.wait() == -signal.SIGINT and b"Traceback" not in process.stderr.read()


def test_help_imports_no_engine():
    script = "import sys, budwood.cli.main; sys.exit(len(sys.modules.keys() & {'numpy', 'fastapi', 'tokenizers'}))"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
