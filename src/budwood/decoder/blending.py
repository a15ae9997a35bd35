"""Several adapters as one. Their LoRAs lie side by side, so the blend runs like an adapter of the summed rank.

As in PEFT, a strength scales only the LoRAs. What an adapter saved whole is taken as it is.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from budwood.decoder.changes import AdapterChanges
from budwood.decoder.module_changes import Change
from budwood.errors import RequestError


class _Share(NamedTuple):
    """One adapter's, in one module."""

    name: str
    change: Change
    strength: float


def blend_changes(parts: Sequence[tuple[AdapterChanges, float]]) -> AdapterChanges:
    """Each has its strength. They have one vocabulary, and no DoRA."""
    joined_downs: dict[tuple[int, ...], np.ndarray] = {}  # by their ids, since modules may share a `down`
    blended = {}
    for module in dict.fromkeys(module for changes, _ in parts for module in changes):
        shares = [_Share(changes.name, changes[module], strength) for changes, strength in parts if module in changes]
        change = blended[module] = _saved_whole(module, shares)
        _add_token_rows(change, module, shares)
        downs = [share.change.down for share in shares if share.change.down is not None]
        if downs:
            change.down = joined_downs.setdefault(tuple(map(id, downs)), np.concatenate(downs))
            ups = [one.change.up * np.float32(one.strength) for one in shares if one.change.up is not None]
            change.up = np.concatenate(ups, axis=1)
        biases = [
            one.change.added_bias * np.float32(one.strength) for one in shares if one.change.added_bias is not None
        ]
        change.added_bias = np.sum(biases, axis=0) if biases else None
    first, _ = parts[0]
    return AdapterChanges(blended, first.name, first.vocabulary)


def _conflict(first: _Share, second: _Share, reason: str) -> RequestError:
    return RequestError(f"{first.name} and {second.name} cannot be blended: {reason}.", "adapter")


def _saved_whole(module: str, shares: Sequence[_Share]) -> Change:
    found = {}
    for field in ("weight", "bias"):
        holders = [share for share in shares if getattr(share.change, field) is not None]
        for other in holders[1:]:
            if not np.array_equal(getattr(holders[0].change, field), getattr(other.change, field)):
                raise _conflict(holders[0], other, f"each has saved a {field} of its own for {module}")
        if holders:
            found[field] = getattr(holders[0].change, field)
    return Change(**found)


def _add_token_rows(change: Change, module: str, shares: Sequence[_Share]) -> None:
    trainers: dict[int, _Share] = {}  # by token id
    rows = []
    for share in shares:
        if share.change.token_ids is None or share.change.token_rows is None:
            continue
        for token, row in zip(share.change.token_ids.tolist(), share.change.token_rows, strict=True):
            if token in trainers:
                raise _conflict(trainers[token], share, f"both have trained the token {token} in {module}")
            trainers[token] = share
            rows.append(row.astype(np.float32))
    if rows:
        change.token_ids = np.array(list(trainers))
        change.token_rows = np.stack(rows)
