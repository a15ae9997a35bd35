"""Generation settings: their names, ranges and defaults, for Python, the command line, recipes and HTTP alike."""

import json
import math
import numbers
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from budwood.errors import RequestError, suggestion

MAX_SEQUENCES = 128
MAX_QUEUE = 512  # sequences that a server takes on, by default
MAX_STRINGS = 1024  # in a list of bans, stops or choices
MAX_STRING_LENGTH = 1024  # of each of those
MAX_REGEX_LENGTH = 65536
MAX_MAGNITUDE = 1e30  # of any number, so that it is finite in float32
MAX_IDS = 65536  # in bad_words_ids or logit_bias
BANS = ("bad_words", "bad_words_ids", "suppress_tokens")
ADDITIVE = (*BANS, "stop", "stop_after")  # a request adds to these, and cannot lift them
GRAMMARS = ("json_schema", "regex", "choice", "ebnf")
YES_WORDS = ("true", "1", "yes", "on")
NO_WORDS = ("false", "0", "no", "off")
# transformers' settings that change the text and that we lack, each with the value at which it does nothing.
UNSUPPORTED: dict[str, Any] = {
    "forced_bos_token_id": None, "forced_eos_token_id": None, "begin_suppress_tokens": [], "sequence_bias": [],
    "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None, "exponential_decay_length_penalty": None, "guidance_scale": 1,
    "penalty_alpha": 0, "dola_layers": None, "num_beam_groups": 1, "diversity_penalty": 0, "force_words_ids": [],
    "watermarking_config": None, "token_healing": False, "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0, "renormalize_logits": False,
}  # fmt: skip


class Rule(NamedTuple):
    needs: str  # completes "must be ..."
    read: Callable[[Any], Any]  # raises ValueError or TypeError


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError


def _number(low: float, high: float = math.inf, *, whole: bool = False, above: bool = False) -> Rule:
    """With `above`, `low` itself is left out."""

    def read(value: Any) -> float:
        _require(isinstance(value, numbers.Real | str) and not isinstance(value, bool))
        number = int(value) if whole else float(value)
        if whole and not isinstance(value, str):
            _require(number == value)
        _require(number > low if above else number >= low)
        _require(number <= high and abs(number) < MAX_MAGNITUDE)
        return number

    needs = "a whole number" if whole else "a number"
    if high < math.inf:
        needs += f" from {low} to {high}"
    elif above:
        needs += f" above {low}"
    else:
        needs += f" of at least {low}"
    return Rule(needs, read)


def _switch(value: object) -> bool:
    _require(isinstance(value, int | str))
    word = str(value).strip().lower()
    _require(word in YES_WORDS or word in NO_WORDS)
    return word in YES_WORDS


def _list(value: Any, longest: int) -> list[Any]:
    _require(isinstance(value, list | tuple) and len(value) <= longest)
    return list(value)


def _text(value: Any, longest: int) -> str:
    _require(isinstance(value, str) and 0 < len(value) <= longest)
    return value.encode().decode()  # refuses lone surrogates


def _strings(value: object) -> tuple[str, ...]:
    texts = [value] if isinstance(value, str) else _list(value, MAX_STRINGS)
    return tuple(_text(text, MAX_STRING_LENGTH) for text in texts)


def _ids(value: object) -> tuple[int, ...]:
    ids = [value] if isinstance(value, int) else _list(value, MAX_IDS)
    return tuple(map(COUNT.read, ids))


def _id_lists(value: object) -> tuple[tuple[int, ...], ...]:
    lists = [_list(ids, MAX_IDS) for ids in _list(value, MAX_IDS)]
    _require(all(lists) and sum(map(len, lists)) <= MAX_IDS)
    return tuple(map(_ids, lists))


def _biases(value: Any) -> dict[int, float]:
    _require(isinstance(value, Mapping) and len(value) <= MAX_IDS)
    read_bias = _number(-100, 100).read
    return {COUNT.read(token): read_bias(bias) for token, bias in value.items()}


def _schema(value: Any) -> dict[str, Any]:
    schema = json.loads(value) if isinstance(value, str) else value  # TGI and vLLM take it as text too
    _require(isinstance(schema, dict))
    return schema


def _some_ids(value: object) -> tuple[int, ...]:
    ids = _ids(value)
    _require(bool(ids))
    return ids


COUNT = _number(0, whole=True)
POSITIVE = _number(1, whole=True)
PORT = _number(0, 65535, whole=True)
SHARE = _number(0, 1)
SECONDS = _number(0)
SEQUENCES = _number(1, MAX_SEQUENCES, whole=True)
SWITCH = Rule("true or false", _switch)
TOKEN_IDS = Rule(f"at most {MAX_IDS} token ids", _ids)
STRINGS = Rule(f"at most {MAX_STRINGS} strings of 1 to {MAX_STRING_LENGTH} characters", _strings)


def _setting(default: object, rule: Rule, meaning: str) -> Any:
    return field(default=default, metadata={"rule": rule, "meaning": meaning})


@dataclass(frozen=True)
class Settings:
    max_new_tokens: int = _setting(2048, COUNT, "The most tokens to generate.")
    max_length: int | None = _setting(None, POSITIVE, "The same, counting the prompt. max_new_tokens wins over it.")
    min_new_tokens: int | None = _setting(None, COUNT, "No end token before this many new tokens.")
    min_length: int = _setting(0, COUNT, "The same, counting the prompt.")
    max_time: float | None = _setting(None, SECONDS, "Stop after this many seconds.")
    do_sample: bool = _setting(False, SWITCH, "Sample, instead of taking the likeliest token.")
    temperature: float = _setting(1.0, _number(0), "0 is greedy. Above 0, it turns sampling on.")
    top_k: int = _setting(50, _number(-1, whole=True), "Sample from this many tokens. 0 is all.")
    top_p: float = _setting(1.0, SHARE, "Sample from the fewest tokens that have this much probability.")
    min_p: float = _setting(0.0, SHARE, "Drop tokens less likely than this share of the likeliest.")
    typical_p: float = _setting(1.0, SHARE, "Sample from the most typical tokens that have this much probability.")
    seed: int = _setting(0, _number(-(2**63), 2**64 - 1, whole=True), "The same seed gives the same text.")
    repetition_penalty: float = _setting(1.0, _number(0, above=True), "Above 1, discourages tokens seen before.")
    presence_penalty: float = _setting(0.0, _number(-2, 2), "Taken from each token that was generated before.")
    frequency_penalty: float = _setting(0.0, _number(-2, 2), "The same, for each time that it was.")
    no_repeat_ngram_size: int = _setting(0, COUNT, "No run of this many tokens occurs twice.")
    num_return_sequences: int = _setting(1, SEQUENCES, "How many completions to give.")
    num_beams: int = _setting(1, SEQUENCES, "Above 1, beam search.")
    length_penalty: float = _setting(1.0, _number(-20, 20), "In beam search, higher favours longer text.")
    early_stopping: bool | str = _setting(
        False,
        Rule("true, false or 'never'", lambda value: value if value == "never" else _switch(value)),
        "When beam search ends, as in transformers.",
    )
    stop: tuple[str, ...] = _setting((), STRINGS, "End before this text.")
    stop_after: tuple[str, ...] = _setting((), STRINGS, "End after the token that completes this text.")
    bad_words: tuple[str, ...] = _setting((), STRINGS, "Never write this text, in any spelling as tokens.")
    bad_words_ids: tuple[tuple[int, ...], ...] = _setting(
        (), Rule(f"lists of token ids, none empty, with at most {MAX_IDS} ids", _id_lists), "Never write these ids."
    )
    suppress_tokens: tuple[int, ...] = _setting((), TOKEN_IDS, "Never write these tokens, even end tokens.")
    allowed_token_ids: tuple[int, ...] = _setting(
        (), Rule(f"1 to {MAX_IDS} token ids", _some_ids), "Write only these tokens."
    )
    logit_bias: Mapping[int, float] | None = _setting(
        None, Rule(f"a map from at most {MAX_IDS} token ids to -100 to 100", _biases), "Added to these tokens' logits."
    )
    eos_token_id: tuple[int, ...] = _setting((), TOKEN_IDS, "More tokens that end the text.")
    ignore_eos: bool = _setting(False, SWITCH, "Go on past end tokens.")
    skip_special_tokens: bool = _setting(True, SWITCH, "Leave control tokens out of the text.")
    truncate: int | None = _setting(None, POSITIVE, "Keep this many of the prompt's last tokens.")
    json_schema: dict[str, Any] | None = _setting(None, Rule("a JSON schema", _schema), "Write JSON of this schema.")
    regex: str | None = _setting(
        None,
        Rule("a regular expression", lambda value: _text(value, MAX_REGEX_LENGTH)),
        "Write text that matches this.",
    )
    choice: tuple[str, ...] = _setting((), STRINGS, "Write one of these.")
    ebnf: str | None = _setting(
        None,
        Rule("a grammar in GBNF or Lark", lambda value: _text(value, MAX_REGEX_LENGTH)),
        "Write text that this grammar, in GBNF or Lark, describes.",
    )
    thinking_budget: int | None = _setting(None, COUNT, "End a chat reply's thinking after this many tokens.")
    logprobs: int | None = _setting(
        None, _number(0, 20, whole=True), "Report each token's log-probability, and this many likeliest tokens."
    )
    prompt_logprobs: bool = _setting(False, SWITCH, "Report them for the prompt too.")


RULES: dict[str, Rule] = {setting.name: setting.metadata["rule"] for setting in fields(Settings)}
MEANINGS: dict[str, str] = {setting.name: setting.metadata["meaning"] for setting in fields(Settings)}


def read_value(name: str, value: object, rule: Rule) -> Any:
    with suppress(ValueError, TypeError, OverflowError, RecursionError):
        return rule.read(value)
    raise RequestError(f"{name} must be {rule.needs}, not {value!a:.60}.", name)


def read_switch(given: Mapping[str, Any], name: str) -> bool | None:
    return None if given.get(name) is None else read_value(name, given[name], SWITCH)


def refuse_unsupported(given: Mapping[str, Any], neutral_values: Mapping[str, Any]) -> None:
    """`neutral_values` names what we lack, each with the value at which it does nothing."""
    for name, neutral in neutral_values.items():
        if given.get(name) is not None and given[name] != neutral:
            raise RequestError(f"{name} is not supported.", name)


def read_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """Checked values. None counts as not given."""
    for name in given.keys() - RULES.keys():
        raise RequestError(f"There is no setting {name!a:.60}.{suggestion(str(name), RULES)}", str(name)[:60])
    return {name: read_value(name, value, RULES[name]) for name, value in given.items() if value is not None}


def with_bans(settings: Mapping[str, Any], others: Mapping[str, Any]) -> dict[str, Any]:
    """`settings`, with the others' bans too."""
    bans = {name: tuple(dict.fromkeys((*settings.get(name, ()), *others[name]))) for name in BANS if name in others}
    return {**settings, **bans}


def combine(
    checkpoint: Mapping[str, Any], recipe: Mapping[str, Any], request: Mapping[str, Any], limits: Mapping[str, Any]
) -> Settings:
    """Each argument is from `read_settings`. The later wins, up to the limits."""
    layers = checkpoint, recipe, request
    values = {**checkpoint, **recipe, **request}
    for name in (*ADDITIVE, "eos_token_id"):
        values[name] = tuple(item for layer in layers for item in layer.get(name, ()))
    for name, limit in limits.items():
        value = values.get(name, getattr(Settings, name))
        is_unbounded = value is None or (name == "top_k" and value <= 0)
        values[name] = limit if is_unbounded else min(value, limit)

    if request.get("temperature") and "do_sample" not in recipe and "do_sample" not in request:
        values["do_sample"] = True
    if values.get("temperature") == 0:
        values["do_sample"] = False

    asked_grammars = [name for name in GRAMMARS if request.get(name) not in (None, ())]
    if len(asked_grammars) > 1:
        raise RequestError(f"Give only one of {' and '.join(asked_grammars)}.", asked_grammars[1])
    if asked_grammars:  # it replaces the recipe's, of whatever kind
        for name in set(GRAMMARS).difference(asked_grammars):
            values.pop(name, None)

    settings = Settings(**values)
    draws = settings.do_sample or settings.temperature == 0  # at temperature 0, the same text each time
    if settings.num_return_sequences > settings.num_beams and (settings.num_beams > 1 or not draws):
        message = "num_return_sequences above 1 needs sampling, or at least as many beams."
        raise RequestError(message, "num_return_sequences")
    return settings
