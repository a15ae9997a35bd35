"""The same examples in the layouts and file formats that trainers use."""

import csv
import json

import pyarrow
import pyarrow.parquet

WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": WEATHER}]


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def call(**arguments):
    function = {"name": "weather", "arguments": json.dumps(arguments)}
    return {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": function}]}


def _halves(question):
    instruction, _, given = question.partition("\n\n")
    return {"instruction": instruction, "input": given}


LAYOUTS = {
    "messages": lambda q, a: {"messages": [user(q), assistant(a)]},
    "ShareGPT": lambda q, a: {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]},
    "Alpaca": lambda q, a: _halves(q) | {"output": a, "text": f"### {q}\n### {a}"},
    "prompt and completion": lambda q, a: {"prompt": q, "completion": a},
    "TRL's chats": lambda q, a: {"prompt": [user(q)], "completion": [assistant(a)]},
    "preferences": lambda q, a: {"prompt": q, "chosen": a, "rejected": "No."},
    "whole preferences": lambda q, a: {"chosen": [user(q), assistant(a)], "rejected": [user(q), assistant("No.")]},
    "text and label": lambda q, a: {"Text": q, "Label": a},
}
SUFFIXES = [".jsonl", ".json", ".csv", ".parquet"]


def save(path, rows):
    """In the format that its name says. A CSV's lists are as Python prints them, as from pandas."""
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(rows)
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows, indent=1))
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
