"""What transformers keeps of a sequence, KV and recurrent state alike: how to advance it, and what it takes."""

import inspect
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

STATE_ARGUMENTS = ("cache", "cache_params", "past_key_values")  # by the model and the version of transformers
PROBE_TOKENS = 8  # shorter than any real window, and longer than the convolutions of recurrent layers
STATE_ONLY_TOKENS = 256  # what a sequence is charged, where nothing grows with its length


class Step(NamedTuple):
    logits: torch.Tensor  # [scored rows, vocabulary]
    state: Any  # transformers' own cache; None for a model that keeps none


class StateSize(NamedTuple):
    bytes_per_token: int
    fixed_tokens: int  # the recurrent state of one sequence, as the tokens that take as much


@torch.no_grad()
def advance(module: Any, tokens: Sequence[int], *, state: Any, start: int, scored_rows: int) -> Step:
    """Runs `tokens` from the position `start`. `state` holds those before it, and is changed in place."""
    accepted = inspect.signature(module.forward).parameters
    state_name = next((name for name in STATE_ARGUMENTS if name in accepted), None)
    arguments = {state_name: state} if state_name else {}
    if "logits_to_keep" in accepted:
        arguments["logits_to_keep"] = scored_rows
    # Untold, some rotary models, such as Bamba, count from 0 at each step. Tables of positions may have an offset.
    if "position_ids" in accepted and hasattr(module.config.get_text_config(), "rope_parameters"):
        arguments["position_ids"] = torch.arange(start, len(tokens), device=module.device)[None]
    ids = torch.tensor([tokens[start:]], device=module.device)
    output = module(input_ids=ids, use_cache=True, **arguments)
    return Step(output.logits[0, -scored_rows:], output.get(state_name) if state_name else None)


def measure_state(module: Any) -> StateSize:
    """From two short prompts. Configs name their heads, shared layers and recurrent states in too many ways."""

    def bytes_after(length: int) -> int:
        state = advance(module, [0] * length, state=None, start=0, scored_rows=1).state
        return sum(_storages(state, seen=set()).values())

    short_bytes = bytes_after(PROBE_TOKENS)
    per_token = math.ceil((bytes_after(2 * PROBE_TOKENS) - short_bytes) / PROBE_TOKENS)
    fixed_bytes = max(0, short_bytes - per_token * PROBE_TOKENS)
    if per_token <= 0:
        per_token = max(1, math.ceil(short_bytes / STATE_ONLY_TOKENS))
        fixed_bytes = short_bytes
    return StateSize(bytes_per_token=per_token, fixed_tokens=math.ceil(fixed_bytes / per_token))


def _storages(value: Any, seen: set[int]) -> dict[int, int]:
    """The bytes of each block of memory that `value` holds, by its address: layers may share one."""
    if isinstance(value, torch.Tensor):
        storage = value.untyped_storage()
        return {storage.data_ptr(): storage.nbytes()}
    if id(value) in seen or isinstance(value, torch.nn.Module):
        return {}
    seen.add(id(value))
    if isinstance(value, list | tuple):
        parts = list(value)
    elif isinstance(value, dict):
        parts = list(value.values())
    else:
        parts = list(getattr(value, "__dict__", {}).values())
    return {address: size for part in parts for address, size in _storages(part, seen).items()}
