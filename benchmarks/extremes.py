"""Seeded requests with several stated limits near their maxima at once, and a bystander who wants one token.

They suit a model with SmolLM2's vocabulary and context.
"""

import json
import random
import select
import time
from collections import Counter
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection

from benchmarks.servers import request

VOCABULARY = 49152
BYSTANDER = {"prompt": "Hello", "max_tokens": 1}
MAX_BODY_BYTES = 2_000_000
REQUESTS_A_ROUND = 2
SECONDS_A_ROUND = 2  # the requests run so long, unread, and are then hung up on


def _ids(chance, count):
    return chance.sample(range(100, VOCABULARY), count)


def _chained_references(count):
    links = {f"d{place}": {"$ref": f"#/$defs/d{place + 1}"} for place in range(count)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{count}": {"type": "integer"}}}


def _toward_a():
    return {"logit_bias": {"81": 100}}  # so that the text runs along the words below


# Each request takes one kind of prompt, one of sequences, several of controls, and perhaps a grammar.
PROMPTS = [
    lambda chance: {"prompt": "Once"},
    lambda chance: {"prompt": "a" * 3000},
    lambda chance: {"prompt": _ids(chance, 6000)},
    lambda chance: {"prompt": [81] * 6000},
    lambda chance: {"prompt": "a " * 450_000, "truncate_prompt_tokens": 1000},
    lambda chance: {"prompt": [_ids(chance, 200) for _ in range(128)], "n": 2, "num_beams": 1, "temperature": 1},
]
SEQUENCES = [
    lambda chance: {"n": 128, "temperature": 1},
    lambda chance: {"n": 128, "temperature": 1, "top_k": 0, "typical_p": 0.99},
    lambda chance: {"num_beams": 128},
    lambda chance: {"num_beams": 128, "n": 128, "temperature": 1},
    lambda chance: {},
]
CONTROLS = [
    lambda chance: {"stop_token_ids": _ids(chance, 400)},
    lambda chance: {"stop_token_ids": _ids(chance, 40_000)},
    lambda chance: {"echo": True, "logprobs": 20},
    lambda chance: {"logprobs": 20},
    lambda chance: {"bad_words": ["a" * 400 + f"{place:04}" for place in range(1024)]} | _toward_a(),
    lambda chance: {"bad_words": ["a" * place + "!" for place in range(1, 1024)], "skip_special_tokens": False},
    lambda chance: {"stop": ["a" * 400 + f"{place:04}" for place in range(1024)]} | _toward_a(),
    lambda chance: {"bad_words_ids": [[81] * length + [99] for length in range(1, 360)]},
    lambda chance: {"logit_bias": dict.fromkeys(map(str, _ids(chance, 40_000)), 1)},
    lambda chance: {"no_repeat_ngram_size": 3000, "repetition_penalty": 1.1, "frequency_penalty": 1},
    lambda chance: {"stream": True},
    lambda chance: {"max_tokens": 2000, "ignore_eos": True},
]
GRAMMARS = [
    lambda chance: {"regex": "a?" * 30_000},
    lambda chance: {"regex": "[xy]{5}" + "(a|)" * 1990},
    lambda chance: {"regex": "((a{1000}){1000}){1000}"},
    lambda chance: {"regex": "[a-z ]*[aeiou][a-z ]{30}#"},
    lambda chance: {"regex": r"(\w{1,20} ){900}"},
    lambda chance: {"json_schema": _chained_references(3000)},
    lambda chance: {"json_schema": {"type": "integer", "allOf": [{"multipleOf": 9973}, {"multipleOf": 9967}],
                                    "minimum": -1e17, "maximum": 1e17}},
    lambda chance: {"choice": [f"{place:04}" + "b" * 500 for place in range(1024)]},
]  # fmt: skip
OTHER_ROUTES = [
    ("/tokenize", {"inputs": "1" * 1_990_000}),
    ("/tokenize", {"inputs": "a " * 260_000}),
    ("/v1/chat/completions", {"messages": [{"role": "user", "content": "<|im" * 490_000}], "truncate": 100}),
    ("/generate", {"inputs": ["a"] * 128, "parameters": {"bad_words_ids": [[i] for i in range(100, 49_000)]}}),
]


def extreme_request(chance):
    """A path and a body, within the limit on bodies."""
    if chance.random() < 0.15:
        return chance.choice(OTHER_ROUTES)
    parts = [chance.choice(SEQUENCES), chance.choice(PROMPTS), *chance.sample(CONTROLS, 4)]
    if chance.random() < 0.4:
        parts.insert(2, chance.choice(GRAMMARS))
    body = {}
    for part in parts:
        larger = body | part(chance)
        if len(json.dumps(larger)) <= MAX_BODY_BYTES:
            body = larger
    return "/v1/completions", body


def _status_so_far(connection):
    """Without reading the reply."""
    readable, _, _ = select.select([connection.sock], [], [], 0)
    return connection.getresponse().status if readable else "running"


def run(port, seed, rounds, bystander=BYSTANDER, requests=None):
    """`requests` are sent in place of seeded ones, one in each round."""
    chance = random.Random(seed)
    batches = [[one] for one in requests or ()]
    batches += [[extreme_request(chance) for _ in range(REQUESTS_A_ROUND)] for _ in range(rounds)]
    outcomes, faults, longest_wait = Counter(), [], 0
    for batch in batches:
        with ExitStack() as stack:
            connections = [stack.enter_context(closing(HTTPConnection("127.0.0.1", port))) for _ in batch]
            for connection, (path, body) in zip(connections, batch, strict=True):
                with suppress(ConnectionError):  # it may be refused before all of it is sent
                    connection.request("POST", path, json.dumps(body))
            deadline = time.monotonic() + SECONDS_A_ROUND
            while (started := time.monotonic()) < deadline:
                with request(port, "/v1/completions", bystander) as response:
                    response.read()
                longest_wait = max(longest_wait, time.monotonic() - started)
                if response.status != 200:
                    faults.append(f"The bystander got the status {response.status}.")
                time.sleep(0.05)
            outcomes.update(map(_status_so_far, connections))
    faults += [
        f"A request at the limits got {status}." for status in outcomes if status not in ("running", 200, 400, 422, 429)
    ]
    return {"faults": faults, "at_limits": dict(outcomes), "longest_wait_seconds": round(longest_wait, 2)}
