import json

import pytest
from safetensors.numpy import load_file, save_file
from support.commands import budwood
from support.real import PIRATE, ROOT

DATA = ROOT / "examples" / "data" / "pirate.jsonl"


def check(*arguments):
    done = budwood("check", *arguments, "--json")
    report = json.loads(done.stdout)
    assert done.returncode == bool(report["faults"])
    return report


def test_a_sound_adapter():
    done = budwood("check", PIRATE)
    assert done.returncode == 0 and "3 of 3 answers ended" in done.stdout and done.stdout.endswith("No faults.\n")


def test_data_shows_a_wrong_format(tmp_path):
    turns = [json.loads(line)["messages"] for line in DATA.read_text().splitlines()[:5]]
    (data := tmp_path / "d.jsonl").write_text(
        "\n".join(json.dumps({"instruction": q["content"], "output": a["content"]}) for q, a in turns)
    )
    right, wrong = check(PIRATE, "--data", data), check(PIRATE, "--data", data, "--recipe", "alpaca")
    assert right["ok"] and right["data"]["loss"] < right["data"]["base_loss"] / 4
    table = right["quantisations"]
    assert table["none"]["kl"] == 0 < table["int8"]["kl"] < table["nf4"]["kl"] and right["recommended"] == "int8"
    assert table["none"]["changed_answers"] == 0 < table["nf4"]["changed_answers"]
    assert "the plain chat template" in wrong["faults"][-1]


@pytest.mark.parametrize(("value", "fault"), [(0, "dead"), (float("nan"), "NaN")])
def test_a_dead_or_broken_adapter(tiny, tmp_path, value, fault):
    path = tiny.copy(PIRATE, tmp_path / "a") / "adapter_model.safetensors"
    save_file({name: values * value if "lora_B" in name else values for name, values in load_file(path).items()}, path)
    assert fault in " ".join(check(path.parent)["faults"])


def test_generation_that_cannot_stop(tiny, tmp_path):
    (recipe := tmp_path / "r.toml").write_text("version = 1\n[generation]\nignore_eos = true")
    assert "No answer ended" in check(tiny.base(), "--recipe", recipe)["faults"][0]
