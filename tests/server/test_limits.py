"""No request, however near the limits, takes the server down or shuts another client out."""

import re
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support.commands import paused, serving, serving_process, wait_until

from benchmarks import extremes, servers
from budwood.server import capacity

PATH = "/v1/completions"
KNOWN_KINDS = [
    (PATH, {"prompt": "a", "n": 128, "max_tokens": 2000, "ignore_eos": True}),
    (PATH, {"prompt": "a", "num_beams": 128, "stop_token_ids": list(range(100, 500))}),
    (PATH, {"prompt": list(range(100, 470)), "n": 128, "echo": True, "logprobs": 20, "max_tokens": 1}),
    (PATH, {"prompt": "a" * 999, "n": 128, "bad_words": ["a" * 1000 + f"{place:04}" for place in range(1024)]}),
    (PATH, {"prompt": "a", "regex": "a?" * 30_000}),
    ("/tokenize", {"inputs": "a " * 990_000}),
]


@pytest.mark.linux_only("limits on another process's memory")
def test_requests_at_the_limits(tiny):
    base = tiny.real_sized()
    with serving_process(base, "--adapter", f"bystander={tiny.adapter('plain', base)}") as server:
        bystander = extremes.BYSTANDER | {"model": "bystander"}
        assert server.call(PATH, bystander).status == 200
        process = psutil.Process(server.process.pid)
        cap = process.memory_info().data + 1_500_000_000  # of address space, which threads' stacks count toward
        process.rlimit(psutil.RLIMIT_DATA, (cap, cap))
        before = servers.memory(process.pid, "VmRSS")

        report = extremes.run(server.port, seed=0, rounds=12, bystander=bystander, requests=KNOWN_KINDS)

        assert report["faults"] == [] and server.call("/health").status == 200
        assert servers.memory(process.pid) - before < 500_000_000
        wait_until(lambda: server.metric("kv_pages_in_use") == 0)
    waits = [int(steps) for steps in re.findall(r"adapter=bystander .* first_token_steps=(\d+)", "".join(server.log))]
    assert len(waits) > 18 and max(waits) <= 3
    assert (
        report["at_limits"]["running"] > 4 and report["at_limits"][400] > 1 and "Traceback" not in "".join(server.log)
    )


def test_the_queue_counts_every_sequence(model):
    body = {"prompt": "a", "n": 128, "max_tokens": 2}
    with serving(model) as server, ThreadPoolExecutor(40) as pool:
        with paused(model):
            replies = [pool.submit(server.call, PATH, body) for _ in range(40)]
            wait_until(lambda: sum(reply.done() for reply in replies) >= 36)
            assert sum(seat.places for seat in server.app.state.service.capacity.seats) <= 512
        statuses = [reply.result().status for reply in replies]
    assert set(statuses) == {200, 429} and statuses.count(200) <= 4


def test_large_bodies_are_bounded_together(model, monkeypatch):
    monkeypatch.setattr(capacity, "MAX_BODY_BYTES", 150_000)
    body = {"prompt": "a", "max_tokens": 1, "ignored": "x" * 100_000}
    with serving(model) as server:
        with paused(model):
            held = server.send(PATH, body)
            wait_until(lambda: any(seat.streams for seat in server.app.state.service.capacity.seats))
            assert server.call(PATH, body).status == 429
            assert server.call("/tokenize", {"inputs": "a"}).status == 200
        assert held.getresponse().status == server.call(PATH, body).status == 200


@pytest.mark.parametrize("stream", [False, True])
def test_replies_that_nobody_reads_are_dropped(model, monkeypatch, stream):
    monkeypatch.setattr(capacity, "MAX_UNREAD_BYTES", 1)
    body = {"prompt": list(range(5, 695)), "n": 60, "echo": True, "logprobs": 20, "max_tokens": 1, "stream": stream}
    with serving(model) as server:
        seats = server.app.state.service.capacity.seats
        unread = []
        for count in (1, 2):
            unread.append(server.send(PATH, body))
            wait_until(lambda count=count: sum(bool(seat.waiting_since) for seat in list(seats)) == count)
        wait_until(lambda: server.call(PATH, {"prompt": "a", "max_tokens": 1}) and len(seats) == 1)
        assert unread[1].getresponse().read().count(b'"top_logprobs"') == 60
        with pytest.raises(Exception, match="IncompleteRead"):
            unread[0].getresponse().read()


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (PATH, {"prompt": [9] * 900, "n": 128, "echo": True, "logprobs": 20}, "may repeat 1000000"),
        ("/tokenize", {"inputs": "1" * 300_000}, "more than 262144 tokens"),
    ],
)
def test_limits_are_named(server, path, body, cause):
    reply = server.call(path, body)
    assert reply.status in (400, 422) and cause in reply.text


def test_a_large_reply_is_whole(model, server):
    body = {"prompt": "a", "n": 9, "max_tokens": 100, "logprobs": 20, "seed": 1, "ignore_eos": True}
    reply = server.call(PATH, body)
    expected = model.generate("a", num_return_sequences=9, max_new_tokens=100, do_sample=True, seed=1, ignore_eos=True)
    assert reply.headers["transfer-encoding"] == "chunked"
    assert [choice["text"] for choice in reply.json["choices"]] == [one.text for one in expected.sequences]
