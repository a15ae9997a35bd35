import json
from dataclasses import replace

import pytest
from support.layouts import LAYOUTS, SUFFIXES, TOOLS, WEATHER, assistant, call, save, user

from budwood.data.reader import Reader
from budwood.errors import BudwoodError
from budwood.recipes.recipe import find_recipe, read_recipe

QUESTION = "Name the capital of this country.\n\nPeru"
SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.fixture
def read(model):
    def read(data, recipe=None, **options):
        finetune = model.adapters.main
        if recipe:
            finetune = replace(finetune, recipe=read_recipe(find_recipe(recipe)))
        reader = Reader(data, **options)
        read.line = reader.survey(finetune).describe("it")
        return [reader.example(row, finetune) for row in reader.rows()]

    return read


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_in_every_format(read, tmp_path, layout, suffix):
    [example] = read(save(tmp_path / f"data{suffix}", [LAYOUTS[layout](QUESTION, "Lima")]))
    assert (example.input, example.reference) == ([user(QUESTION)], assistant("Lima"))
    assert example.rejected == (assistant("No.") if "preferences" in layout else None)


CALLS = {
    "OpenAI": {"messages": [user("Lima?"), call(city="Lima")], "tools": TOOLS},
    "LLaMA-Factory": {
        "conversations": [
            {"from": "human", "value": "Lima?"},
            {"from": "function_call", "value": '{"name": "weather", "arguments": {"city": "Lima"}}'},
        ],
        "tools": json.dumps([WEATHER]),
    },
    "TRL": {"prompt": [user("Lima?")], "completion": [call(city="Lima"), {"role": "tool", "content": "20"}]}
    | {"tools": TOOLS},
}


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("layout", CALLS)
def test_tool_calls(read, tmp_path, layout, suffix):
    [example] = read(save(tmp_path / f"data{suffix}", [CALLS[layout]]))
    assert (example.input, example.options) == ([user("Lima?")], {"tools": TOOLS})
    [made] = example.reference["tool_calls"]
    assert made["function"] == {"name": "weather", "arguments": {"city": "Lima"}}


@pytest.mark.parametrize(
    ("row", "prompt", "reference"),
    [
        (
            {"instruction": "c", "output": "d", "system": "Be brief.", "history": [["a", "b"]]},
            [SYSTEM, user("a"), assistant("b"), user("c")],
            "d",
        ),
        ({"instruction": "a", "context": "b", "response": "c"}, [user("a\n\nb")], "c"),
        ({"instruction": "Sort it.", "text": "b", "label": 0}, [user("Sort it.\n\nb")], "0"),
        ({"prompt": "a", "input": "b"}, [user("a\n\nb")], None),
        ({"messages": [user("a"), assistant("b"), user("c")]}, [user("a"), assistant("b"), user("c")], None),
        ({"messages": [user("a"), assistant("b"), assistant("c")], "label": "x"}, [user("a")], "b\nc"),
        ({"messages": json.dumps([user("a"), assistant("b")]), "system": "Be brief."}, [SYSTEM, user("a")], "b"),
        ([user("a"), assistant("b")], [user("a")], "b"),
        ({"prompt": "a", "completion": "b", "label": False}, [user("a")], None),
        ({"prompt": "a", "output": {"b": 1}}, [user("a")], '{"b": 1}'),
        ({"chosen": "The sky is blue.", "rejected": "The sky is black."}, [user("The sky is")], " blue."),
        ({"conversation": "12", "prompt": "a", "tools": "hammer"}, [user("a")], None),
    ],
)
def test_prompts_and_references(read, row, prompt, reference):
    [example] = read([row])
    assert (example.input, example.reference) == (prompt, reference and assistant(reference))


def test_the_line_names_every_column(read):
    read([{"id": 1, "instruction": "a", "input": "b", "output": "c"}, {"instruction": "a", "history": "none"}])
    assert read.line == (
        "Read 2 rows of it: 'instruction' + 'input' as the prompt; 'output' as the reference."
        " Not used: 'history', 'id'."
    )
    read([{"instruction": "a", "system": "b", "output": "c"}], recipe="alpaca")
    assert read.line.endswith("'instruction' as the recipe's fields; 'output' as the reference. Not used: 'system'.")


def test_overrides(read):
    row = {"Ticket": "a", "text": "b", "team": "c", "answer": "d", "system": "Windows"}
    [example] = read([row], columns={"input": "ticket", "label": "team", "system": ""})
    assert (example.input, example.reference, example.is_label) == ([user("a")], assistant("c"), True)
    [example] = read([{"messages": [{"role": "system", "content": "Old."}, user("a")]}], system="Be brief.")
    assert example.input == [SYSTEM, user("a")]
    [example] = read([row], recipe="alpaca", columns={"instruction": "text", "input": "ticket"})
    assert example.input == {"instruction": "b", "input": "a"}


@pytest.mark.parametrize(
    ("row", "options", "cause"),
    [
        ({"ticket": "a"}, {}, "It has: 'ticket'. Name one with --column"),
        ({"ticket": "a"}, {"columns": {"inptu": "ticket"}}, "Did you mean 'input'"),
        ({"prompt": "a"}, {"columns": {"output": "team"}}, "no column 'team'"),
        ({"instruction": " ", "input": "a"}, {"recipe": "alpaca"}, "nothing for 'instruction'"),
        ({"instruction": "a"}, {"recipe": "alpaca", "system": "b"}, "--system goes with a chat"),
        ({"prompt": "", "completion": "b", "text": "a b"}, {}, "no input"),
        ({"messages": [assistant("b")]}, {}, "no input"),
        ({"messages": "[{'role': 'user', 'content': 'a'}\n {'role': 'assistant'}]"}, {}, "Cannot read the messages"),
        ({"chosen": [user("a"), assistant("b")], "rejected": [user("c"), assistant("d")]}, {}, "different prompts"),
    ],
)
def test_refusals(read, row, options, cause):
    with pytest.raises(BudwoodError, match=cause):
        read([row], **options)


@pytest.mark.parametrize(
    "text",
    [
        "Input,,\nid,prompt,team\n1,a,x\n2,b,y\n",
        "Input\nid,prompt\n1,a\n2,b\n",
        "Tickets, March\nExported today\n\nid;prompt;team\n1;a;x\n2;b;y\n",
        "Report,2024,\n,,\nid,prompt,team\n1,a,x\n2,b,y\n",
        "My prompts\nprompt\na\nb\n",
        ",prompt\n0,a\n1,b\n",
        "prompt,\na,\nb,note\n",
    ],
)
def test_titles_and_what_only_looks_like_one(read, tmp_path, text):
    (tmp_path / "in.csv").write_text(text)
    assert [example.input for example in read(tmp_path / "in.csv")] == [[user("a")], [user("b")]]


def test_a_title_is_no_header_even_where_no_column_is_known(read, tmp_path):
    (tmp_path / "in.csv").write_text("Input,,\nid,ticket,team\n1,a,x\n")
    with pytest.raises(BudwoodError, match="It has: 'id', 'ticket', 'team'"):
        read(tmp_path / "in.csv")


def test_a_very_wide_table(read, tmp_path):
    row = {f"c{index}": "x" for index in range(16_382)} | {"prompt": "a", "tools": "hammer"}
    [example] = read(save(tmp_path / "in.csv", [row]))
    assert example.input == [user("a")] and "Not used: 'tools', 'c0'" in read.line and "16373 more" in read.line


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [("a.json", "[{}, oops]", "not one JSON array"), ("a.parquet", "PAR1", "as Parquet"), ("a.json", "[]", "no rows")],
)
def test_damaged_files(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(BudwoodError, match=cause):
        Reader(tmp_path / name)
