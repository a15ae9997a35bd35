"""Mistral's tekken.json, made ready for transformers' converter, which alone knows neither old files nor BOS."""

import json
from typing import Any

from budwood.checkpoints.locate import Source

TEKKEN_FILE = "tekken.json"
# Before version 7 a file did not list its control tokens. These come first, in the order of their ids.
UNLISTED_CONTROLS = (
    "<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]",
    "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]",
    "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]",
)  # fmt: skip
# What the format takes for granted.
SETTINGS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>", "add_bos_token": True}


def prepare_tekken(copy: Source) -> dict[str, Any]:
    """Completes the file in our private copy of a folder. Returns the tokenizer's settings that no file gives."""
    tekken = copy.read_json(TEKKEN_FILE)
    if tekken.get("special_tokens") is None:
        tekken["special_tokens"] = [{"rank": rank, "token_str": text} for rank, text in enumerate(UNLISTED_CONTROLS)]
    (copy.folder / TEKKEN_FILE).write_text(json.dumps(tekken))
    stated = copy.read_json("tokenizer_config.json") | copy.read_json("special_tokens_map.json")
    return {key: value for key, value in SETTINGS.items() if stated.get(key) is None}
