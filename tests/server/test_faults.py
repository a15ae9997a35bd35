"""Overload, hang-ups, bad bodies, keys, and stopping."""

import json
import signal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.commands import assert_refused, paused, serving, serving_process, wait_until
from support.commands import budwood as run
from support.real import PIRATE, chat

import budwood
from benchmarks.soak import soak
from budwood.settings import RULES

LONG = {"prompt": "a", "max_tokens": 1000, "ignore_eos": True}
SHORT = {"prompt": "a", "max_tokens": 3}
PATH = "/v1/completions"
ADMIN = {"Authorization": "Bearer admin"}


@pytest.mark.parametrize(
    ("body", "status", "field"),
    [
        (b"{", 400, None),
        (b"\xff", 400, None),
        (b"[]", 400, None),
        (b'{"prompt": "a", "temperature": NaN}', 400, "temperature"),
        (b'{"prompt": "a", "top_p": 1e999}', 400, "top_p"),
        (b'{"prompt": "\\ud800"}', 400, "prompt"),
        (b'{"prompt": ' + b"[" * 70 + b"]" * 70 + b"}", 400, "prompt"),
        (b"[" * 100_000, 400, None),
        ({"prompt": 5}, 400, "prompt"),
        ({}, 400, "prompt"),
        ({"prompt": "a " * 5000}, 400, "prompt"),
        ({"prompt": ["a"] * 129}, 400, "prompt"),
        (SHORT | {"n": 129}, 400, "n"),
        (SHORT | {"max_tokens": "3"}, 400, "max_tokens"),
        (SHORT | {"temperature": -1}, 400, "temperature"),
        (SHORT | {"logit_bias": {"700": 1}}, 400, "logit_bias"),
        (SHORT | {"stop": ["a"] * 1025}, 400, "stop"),
        (SHORT | {"suffix": "b"}, 400, "suffix"),
        (
            SHORT | {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 5}}}},
            400,
            "response_format",
        ),
    ],
    ids=lambda value: ascii(value)[-40:],
)
def test_bad_bodies(server, body, status, field):
    reply = server.call(PATH, body)
    assert (reply.status, reply.json["error"]["param"]) == (status, field)


def test_a_large_body_is_refused_unread(server):
    reply = server.call("/generate", b"", **{"Content-Length": "3000000"})
    assert (reply.status, reply.json["error_type"]) == (413, "validation")


NAMES = [
    *RULES,
    "model",
    "n",
    "stream",
    "stream_options",
    "echo",
    "tools",
    "tool_choice",
    "response_format",
    "grammar",
    "adapter_id",
    "details",
    "top_n_tokens",
    "chat_template_kwargs",
    "prompt",
    "messages",
    "inputs",
    "parameters",
]
KEYS = st.sampled_from(["type", "role", "content", "function", "name", "value", "tool_calls", "1", "messages"])
SCALARS = (
    st.none() | st.booleans() | st.sampled_from([-1, 0, 2, 10**30, 1e-300, 1e29, "", "a", "user", "json", "regex"])
)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3), max_leaves=5
)


@settings(max_examples=600)
@given(
    path=st.sampled_from([PATH, "/v1/chat/completions", "/", "/generate_stream", "/tokenize"]),
    extra=st.dictionaries(st.sampled_from(NAMES), VALUES, max_size=2),
)
def test_no_body_gives_a_5xx(server, path, extra):
    body = SHORT | {"messages": chat("a"), "inputs": "a", "parameters": {"max_new_tokens": 2} | extra} | extra
    reply = server.call(path, body)
    assert reply.status < 500 and "server failed" not in reply.text and "request failed" not in reply.text


@pytest.mark.parametrize("stream", [False, True])
def test_overload_and_hang_ups(model, stream):
    with serving(model, max_queue=2) as server:
        before = model.engine.steps
        with paused(model):
            connections = [server.send(PATH, LONG | {"stream": stream}) for _ in range(2)]
            wait_until(lambda: sum(len(seat.streams) for seat in server.app.state.service.capacity.seats) == 2)
            refused = server.call(PATH, SHORT)
            assert (refused.status, refused.headers["retry-after"]) == (429, "1")
            assert server.call("/generate", {"inputs": "a"}).json["error_type"] == "overloaded"
            for connection in connections:
                connection.close()
            wait_until(lambda: not server.app.state.service.capacity.seats)
        assert server.call(PATH, SHORT).status == 200
        assert model.engine.steps - before <= 4 and server.metric("kv_pages_in_use") == 0


def test_a_slow_reader_holds_no_place(model):
    with serving(model, max_queue=1) as server:
        stalled = server.send(PATH, LONG | {"stream": True, "logprobs": 20, "n": 8})
        stalled.getresponse().read(1)
        wait_until(lambda: server.call(PATH, SHORT).status == 200)
        stalled.close()


def test_a_dead_engine(tiny):
    with budwood.load(tiny.base()) as model, serving(model) as server:
        model.engine.runner.forward = lambda *_: 1 / 0
        assert [server.call(*call).status for call in [(PATH, SHORT), ("/health",), (PATH, SHORT)]] == [503] * 3


def test_loading_and_unloading(tiny, model, server):
    def load(kind, headers=ADMIN, **more):
        return server.call(
            "/v1/load_lora_adapter", {"lora_name": "new", "lora_path": str(kind)} | more, **headers
        ).status

    def text(name):
        return server.call(PATH, SHORT | {"model": name}).json["choices"][0]["text"]

    assert [load(tiny.adapter("plain"), {}), load(tiny.adapter("plain")), load(tiny.adapter("dora"))] == [401, 200, 400]
    assert load(PIRATE, load_inplace=True) == 400 and text("new") == text("one")
    assert load(tiny.adapter("dora"), load_inplace=True) == 200 and text("new") == text("two")
    assert [server.call("/v1/unload_lora_adapter", {"lora_name": "new"}, **ADMIN).status for _ in range(2)] == [
        200,
        404,
    ]
    with serving(model) as closed:
        assert closed.call("/v1/load_lora_adapter", {}, Authorization="Bearer ").status == 403


def test_api_key(model):
    with serving(model, api_keys=("key",), admin_key="admin") as server:
        statuses = [
            server.call(PATH, SHORT, Authorization=value).status
            for value in ("", "Bearer ke", "Bearer é", "Bearer key")
        ]
        assert statuses == [401, 401, 401, 200]
        assert [server.call(path).status for path in ("/health", "/metrics", "/v1/models")] == [200, 401, 401]
        assert server.call("/v1/unload_lora_adapter", {}, Authorization="Bearer key").status == 401


def test_web_pages(model):
    with serving(model, origins=("https://app.example",)) as server:
        for headers in (
            {"Origin": "https://other.example"},
            {"Origin": "null"},
            {"Host": "other.example"},
            {"Origin": "http://127.0.0.1:1"},
        ):
            assert server.call(PATH, SHORT, **headers).status == 403
        assert server.call(PATH, SHORT, Origin=server.url).status == 200
        assert (
            server.call(PATH, SHORT, Origin="https://app.example").headers["access-control-allow-origin"]
            == "https://app.example"
        )


def test_starting(tiny, server):
    assert_refused(run("serve", tiny.base(), "--host", "0.0.0.0"), "--no-auth")
    assert_refused(run("serve", tiny.base(), "--port", server.port), "Cannot listen")
    assert_refused(run("serve"), "MODEL_ID")


def test_metrics_log_and_draining():
    with serving_process(HF_MODEL_DIR=str(PIRATE)) as server:
        assert server.call(PATH, {"prompt": "my secret", "max_tokens": 3}).status == 200
        assert (server.metric("generated_tokens_total"), server.metric("first_token_seconds_count")) == (3, 1)
        response = server.send(PATH, LONG | {"max_tokens": 150, "stream": True}).getresponse()
        server.process.send_signal(signal.SIGTERM)
        *_, last, done = response.read().decode().split("\n\n")[:-1]
        assert (json.loads(last[6:])["choices"][0]["finish_reason"], done) == ("length", "data: [DONE]")
        assert server.process.wait() == 0
    assert (
        "POST /v1/completions 200" in server.log[0]
        and "new_tokens=3" in server.log[0]
        and "secret" not in "".join(server.log)
    )


def test_a_short_soak(tiny):
    adapters = [tiny.adapter("plain"), tiny.adapter("dora")]
    with serving_process(tiny.base(), "--admin-key", "admin", "--kv-memory", "1MB", "--max-queue", 24) as server:
        report = soak(server.port, "admin", adapters, clients=40, seconds=5)
    assert report["faults"] == [] and all(report[kind] for kind in ("checked", "hung_up", "refused", "swaps"))
