import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.real import chat

import budwood
from budwood.recipes.output import extract
from budwood.recipes.recipe import OutputRules, built_in_names, find_recipe, read_recipe


@pytest.mark.parametrize("name", built_in_names())
def test_saved_on_windows(tmp_path, name):
    (saved := tmp_path / "r.toml").write_bytes(b"\xef\xbb\xbf" + find_recipe(name).read_bytes().replace(b"\n", b"\r\n"))
    assert read_recipe(saved) == read_recipe(find_recipe(name))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "version = 1"),
        ("version = 2", "newer budwood"),
        ("version = 1\nquantise = 'nf4'", "Did you mean 'quantize'"),
        ("version = 1\ntemperature = 1", r"belongs under \[generation\]"),
        ("version = 1\n[prompt]\ntemplat = ''", "Did you mean 'prompt.template'"),
        ("version = 1\n[prompt]\ntemplate = '{{ a'", "not a valid template"),
        ("version = 1\n[prompt]\ntemplate = '{question}'", "uses no field"),
        ("version = 1\n[prompt]\ntemplate = '{{ question }}'\nstring = 'questoin'", "Did you mean 'question'"),
        ("version = 1\n[prompt]\ntemplate = '{{ q }}'\nstring = ''", "the field '' is unknown"),
        ("version = 1\n[prompt]\ntrim = 'keep_end'", "Did you mean 'keep-end'"),
        ("version = 1\n[generation]\ntemprature = 1", "Did you mean 'temperature'"),
        ("version = 1\n[generation]\ntop_p = 7", "top_p must be a number from 0 to 1"),
        ("version = 1\n[reply]\nfields = {a = 'txt'}", "Did you mean 'text'"),
        ("version = 1\n[reply]\nstrip = true", r"'reply.strip' belongs under \[output\]"),
        ("version = 1\n[prompt]\nmax_tokens = '64'", "prompt.max_tokens must be a whole number"),
        ("version = 1\n[prompt]\nraw = 1", "prompt.raw must be true or false"),
        ("version = 1\n[prompt]\nmessages = {usr = 'q'}", "in prompt.messages, 'usr' is unknown. Did you mean 'user'"),
        ("version = 1\n[limits]\nmax_tokens = 5", "in limits, .* Did you mean 'max_new_tokens'"),
        ("version = 1\nsafety = [1]", "each value in safety must be a string"),
        ("version = 1\n[prompt", "line 2|end of document"),
    ],
)
def test_faults_are_named(tmp_path, text, cause):
    (path := tmp_path / "r.toml").write_text(text)
    with pytest.raises(budwood.LoadError, match=cause):
        read_recipe(path)


def test_a_model_with_no_recipe_starts_without_pydantic():
    code = "import sys, budwood.cli.main, budwood.loading.load; sys.exit('pydantic' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_utf_16_is_named(tmp_path):
    (path := tmp_path / "r.toml").write_text("version = 1", "utf-16")
    with pytest.raises(budwood.LoadError, match="UTF-8"):
        read_recipe(path)


@given(
    name=st.sampled_from(built_in_names()),
    line=st.integers(0, 40),
    value=st.sampled_from(["1", "-1", "[[1]]", "{a = []}", "''", "true", "1979-05-27"]),
)
def test_any_wrong_value_is_a_load_error_or_harmless(tmp_path_factory, name, line, value):
    lines = find_recipe(name).read_text().splitlines()
    lines[line % len(lines)] = f"{lines[line % len(lines)].partition('=')[0]}= {value}"
    (path := tmp_path_factory.mktemp("recipe") / "r.toml").write_text("\n".join(lines))
    try:
        assert read_recipe(path).source
    except budwood.LoadError as error:
        assert str(path) in str(error) and "\n" not in str(error)


def test_a_recipe_belongs_to_its_adapter(tiny, model, tmp_path):
    folder = tiny.copy(tiny.adapter("plain"), tmp_path / "adapter")
    (folder / "Budwood.TOML").write_text(
        'version = 1\nquantize = "4bit"\n[prompt]\ntemplate = "Q: {{ q }}\\nA:"\nstring = "q"'
    )
    model.add_adapter("asks", folder)
    results = model.generate_many(["{{ 7*7 }}</s>"] * 2, adapter=["asks", "one"], max_new_tokens=1)
    assert [result.prompt for result in results] == ["Q: {{ 7*7 }}</s>\nA:", "{{ 7*7 }}</s>"]
    assert [2 in result.prompt_token_ids for result in results] == [False, True]
    with budwood.load(folder) as own, budwood.load(folder, quantize="int8") as overridden:
        assert (own.quantize, overridden.quantize) == ("nf4", "int8")


def test_alpaca(tiny, model):
    model.add_adapter("alpaca", tiny.adapter("plain"), recipe="alpaca")
    bare = "Below is an instruction that describes a task. Write a response that appropriately completes the request."
    for asked in ("Add.", chat("Add."), {"instruction": "Add."}):
        assert (
            model.prepare(asked, adapter="alpaca").prompt.text == f"{bare}\n\n### Instruction:\nAdd.\n\n### Response:\n"
        )
    text = model.prepare({"instruction": "Add.", "input": "1 2"}, adapter="alpaca").prompt.text
    assert text.endswith("completes the request.\n\n### Instruction:\nAdd.\n\n### Input:\n1 2\n\n### Response:\n")
    for bad, cause in [({"instuction": "a"}, "Did you mean"), ({}, "needs the field"), (chat("a") * 2, "no more")]:
        with pytest.raises(budwood.RequestError, match=cause):
            model.generate(bad, adapter="alpaca")


@pytest.mark.parametrize(
    ("prompt", "completion", "expected"),
    [
        ("OUTPUT:\n[1]\nOUTPUT:\n", '["a]", ["b"]] and [2]', '["a]", ["b"]]'),
        ("go", " OUTPUT:\n['it's ]', 'b'] OUTPUT:\n[3]", "['it's ]', 'b']"),
        ("OUTPUT:\r\n", "[don't stop, it's fine]", "[don't stop, it's fine]"),
        ("OUTPUT:\n[", '"a\\"]"]', '["a\\"]"]'),
        ("OUTPUT:\n", '["never closed"', None),
        ("no marker", "[1]", None),
    ],
)
def test_extracting_a_list(prompt, completion, expected):
    assert extract(OutputRules(after="OUTPUT:\n", extract="list"), prompt, completion) == expected
