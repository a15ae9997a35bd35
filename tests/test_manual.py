"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
import subprocess

import pytest
from support.commands import budwood as run
from support.commands import serving_process
from support.real import PIRATE, ROOT

import budwood
from budwood.cli.config_file import read_config

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    found = [re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL) for page in PAGES]
    return list(dict.fromkeys(text for some in found for kind, text in some if kind == language))


COMMANDS = list(dict.fromkeys(part for text in blocks("") for part in re.split(r"\n| && ", text)))


@pytest.fixture(autouse=True)
def in_the_checkout(monkeypatch):
    monkeypatch.chdir(ROOT)


@pytest.mark.parametrize("index", range(len(blocks("python"))))
def test_python(index):
    exec(blocks("python")[index], names := {"budwood": budwood})
    with names["model"] as model:
        assert model.generate([{"role": "user", "content": "What is tea?"}]).text.startswith("Arr")


@pytest.mark.parametrize("index", range(len(blocks("toml"))))
def test_recipes_and_configs(pirate, tmp_path, index):
    (tmp_path / "budwood.toml").write_text(blocks("toml")[index])
    if "[adapters]" in blocks("toml")[index]:
        assert read_config(tmp_path / "budwood.toml").adapters
        return
    pirate.add_adapter("manual", PIRATE, recipe=tmp_path / "budwood.toml")
    assert pirate.generate("Who?", adapter="manual", max_new_tokens=1).prompt.endswith("Who?\n\n### SQL:\n")
    pirate.remove_adapter("manual")


@pytest.mark.parametrize("line", [line for line in COMMANDS if line.startswith("budwood ")])
def test_commands_have_their_options(line):
    done = run(*shlex.split(line, comments=True)[1:], "--help")
    assert done.returncode == 0, done.stderr


def test_serve_and_curl():
    serve, curl = (next(line for line in COMMANDS if line.startswith(start)) for start in ("budwood serve", "curl"))
    with serving_process(*shlex.split(serve)[2:]) as server:
        command = shlex.split(curl.replace("localhost:8080", server.url))
        assert "billing" in subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], anchor
