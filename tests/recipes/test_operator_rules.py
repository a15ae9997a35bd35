"""No request lifts a recipe's bans or limits."""

import pytest
from support.commands import serving
from support.tiny import EOS

import budwood

BANNED = 300
RULES = f"""version = 1
[generation]
bad_words = ["Abort"]
bad_words_ids = [[{BANNED}], [{EOS}]]
[limits]
max_new_tokens = 5
"""


@pytest.fixture(scope="module")
def served(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    (folder / "rules.toml").write_text(RULES)
    own = tiny.copy(tiny.adapter("dora"), folder / "adapters" / "own")
    (own / "budwood.toml").write_text('version = 1\n[generation]\nbad_words = ["Own"]\n[limits]\nmax_new_tokens = 50')
    with budwood.load(tiny.adapter("plain"), recipe=folder / "rules.toml", adapter_dir=folder / "adapters") as model:
        model.add_adapter("added", tiny.adapter("dora"))
        yield model


@pytest.mark.parametrize("name", [None, "base", "added", "own"])
def test_an_operators_recipe_holds_under_every_name(served, name):
    result = served.generate("a", adapter=name, logit_bias={BANNED: 100}, max_new_tokens=99, ignore_eos=True)
    assert len(result.token_ids) == 5 and BANNED not in result.token_ids
    assert len(served.generate("a", adapter=name, max_length=99, ignore_eos=True).token_ids) == 5
    with pytest.raises(budwood.RequestError, match="no token"):
        served.generate("Abor", adapter=name, choice=["t"])


def test_an_adapters_own_recipe_stays_its_own(served):
    assert served.generate("Ow", choice=["n"]).text == "n"
    with pytest.raises(budwood.RequestError, match="no token"):
        served.generate("Ow", adapter="own", choice=["n"])


@pytest.mark.parametrize("more", [{}, {"ignore_eos": True}, {"num_beams": 2}, {"regex": ".*"}])
def test_making_a_banned_token_an_end_token_does_not_lift_the_ban(served, more):
    text = served.adapters.main.codec.token_text(BANNED)
    body = {"prompt": "a", "logit_bias": {BANNED: 100}, "stop_token_ids": [BANNED], "logprobs": 0} | more
    with serving(served) as server:
        tokens = server.call("/v1/completions", body).json["choices"][0]["logprobs"]["tokens"]
    assert tokens and text not in tokens


def test_as_in_transformers_a_ban_on_the_models_end_token_is_dropped(served):
    assert served.generate("a", logit_bias={EOS: 100}).token_ids == [EOS]
