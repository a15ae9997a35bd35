"""`budwood serve --replicas 2`, on a real local Ray."""

import ipaddress
import json
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc
import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families
from support.commands import assert_refused, budwood, serving_process, wait_until

KEY = {"Authorization": "Bearer key"}
LONG = {"prompt": "Once", "max_tokens": 1000, "ignore_eos": True, "n": 16, "temperature": 1}


@pytest.fixture(scope="module")
def cluster(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    for name, kind in (("one", "plain"), ("two", "dora"), ("three", "rslora"), ("four", "subset")):
        tiny.copy(tiny.adapter(kind), folder / name)
    options = "--replicas", 2, "--quantize", "none", "--adapter-dir", folder, "--api-key", "key"
    with serving_process(tiny.base(), *options, "--max-queue", 40) as server:
        server.folder, top = folder, psutil.Process(server.process.pid)
        server.processes = lambda: [top, *top.children(recursive=True)]
        yield server
        started = server.processes()
    assert server.process.returncode == 0
    wait_until(lambda: not any(p.is_running() and p.status() != "zombie" for p in started))
    assert not any("Once" in line for line in server.log)


def by_replica(cluster, metric):
    lines = cluster.call("/metrics", **KEY).text.splitlines()
    return [float(line.split()[-1]) for line in lines if line.startswith(f"budwood_{metric}{{")]


def tokens_by_replica(cluster):
    tokens = Counter()
    for family in text_string_to_metric_families(cluster.call("/metrics", **KEY).text):
        for sample in family.samples:
            if sample.name == "budwood_generated_tokens_total":
                tokens[sample.labels["replica"]] += sample.value
    return tokens


def replicas(cluster):
    named = [process for process in psutil.process_iter(["cmdline"]) if ":Replica" in str(process.info["cmdline"])]
    return list(set(named) & set(cluster.processes()))


def complete(cluster, name, **more):
    return cluster.call("/v1/completions", {"model": name, "prompt": "Once", "max_tokens": 8} | more, **KEY)


def test_the_same_routes_keys_and_limits(cluster, model):
    client, expected = (
        openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="key"),
        model.generate("Once", max_new_tokens=8),
    )
    chunks = client.completions.create(model="tgi", prompt="Once", max_tokens=8, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected.text
    assert {"one", "two"} < {gpu.id for gpu in client.models.list()}
    body = {"inputs": "Once", "parameters": {"max_new_tokens": 8}}
    assert cluster.call("/generate", body, **KEY).json == {"generated_text": expected.text}
    assert [cluster.call(path).status for path in ("/health", "/openapi.json", "/info", "/metrics")] == [
        200,
        200,
        401,
        401,
    ]
    assert [cluster.call("/", body).status, cluster.call("/", body, **KEY).status] == [401, 200]
    assert [complete(cluster, "nobody").status, complete(cluster, "one", top_p=9).status] == [404, 400]
    assert [cluster.call("/", b"{", **KEY).status, cluster.call("/nowhere", **KEY).status] == [400, 404]
    assert cluster.call("/", b"", **KEY, **{"Content-Length": "3000000"}).status == 413
    assert cluster.call("/v1/load_lora_adapter", {"lora_name": "a", "lora_path": "."}, **KEY).status == 403


def test_a_request_goes_where_its_adapter_is(cluster, tiny, model):
    def a_round_loads_nothing():
        before = sum(by_replica(cluster, "adapter_loads"))
        assert {complete(cluster, name).status for name in ("one", "two", "three", "four") * 3} == {200}
        return sum(by_replica(cluster, "adapter_loads")) == before

    for name in ("one", "two", "three", "four"):
        assert complete(cluster, name).status == 200
        time.sleep(1.5)  # Ray spreads the news in the background, and does not show when it has
    wait_until(a_round_loads_nothing)
    assert sum(by_replica(cluster, "adapter_loads")) < 7  # with no routing, both replicas would load all four
    (cluster.folder / "four").rename(cluster.folder / ".old")
    tiny.copy(tiny.adapter("plain"), cluster.folder / "four")
    assert (
        complete(cluster, "four").json["choices"][0]["text"]
        == model.generate("Once", adapter="one", max_new_tokens=8).text
    )


@pytest.mark.parametrize("stream", [True, False])
def test_a_hang_up_cancels_on_the_replica(cluster, stream):
    before = sum(by_replica(cluster, "generated_tokens_total"))
    connection = cluster.send("/v1/completions", LONG | {"n": 128, "stream": stream}, **KEY)
    wait_until(lambda: sum(by_replica(cluster, "kv_pages_in_use")) > 128)
    connection.close()
    wait_until(lambda: sum(by_replica(cluster, "generated_tokens_total")) > before)
    assert sum(by_replica(cluster, "generated_tokens_total")) - before < 128 * 1000
    wait_until(lambda: not sum(by_replica(cluster, "kv_pages_in_use")))


def overload_and_hang_up(cluster):
    """Gives the reply to the last of more requests than the queue holds."""
    waiting = [cluster.send("/v1/completions", LONG | {"n": 1, "logprobs": 5}, **KEY) for _ in range(60)]
    reply = waiting[-1].getresponse()
    for connection in waiting:
        connection.close()
    wait_until(lambda: complete(cluster, "base").status == 200 and not sum(by_replica(cluster, "running_sequences")))
    return reply


def test_overload(cluster):
    reply = overload_and_hang_up(cluster)
    assert (reply.status, reply.getheader("Retry-After")) == (429, "1")


def test_hang_ups_leave_every_replica_in_use_and_no_traceback(cluster):
    def both_have_served_since(before):
        assert complete(cluster, "base").status == 200
        return len(tokens_by_replica(cluster) - before) == 2  # this scrape must not keep a wrong count alive

    for _ in range(3):
        overload_and_hang_up(cluster)
        wait_until(partial(both_have_served_since, tokens_by_replica(cluster)))
    assert not [line for line in cluster.log if "Traceback" in line]


def test_it_keeps_to_loopback_and_wants_its_token(cluster):
    def is_local(address):
        found = ipaddress.ip_address(address.ip)
        return (getattr(found, "ipv4_mapped", None) or found).is_loopback

    sockets = [(process, one) for process in cluster.processes() for one in process.net_connections()]
    assert all(is_local(one.raddr) for _, one in sockets if one.raddr)
    open_to_all = [(process, one) for process, one in sockets if one.status == "LISTEN" and not is_local(one.laddr)]
    assert {process for process, _ in open_to_all} == set(replicas(cluster))
    for _, one in open_to_all:
        with grpc.insecure_channel(f"127.0.0.1:{one.laddr.port}") as channel, pytest.raises(grpc.RpcError) as refusal:
            channel.unary_unary("/ray.serve.ASGIService/HandleRequest")(b"", timeout=20)
        assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_killing_a_replica_under_load(cluster, model):
    names, options, stop = ("base", "one", "two"), {"max_tokens": 400, "ignore_eos": True}, threading.Event()
    right = {name: model.generate("Once", adapter=name, max_new_tokens=400, ignore_eos=True).text for name in names}

    outcomes = set()

    def client(number):
        name, streams = names[number % 3], bool(number % 2)
        while not stop.is_set():
            reply = complete(cluster, name, stream=streams, **options)
            lines = [line[6:] for line in reply.text.splitlines() if line.startswith("data: {")] or [reply.text]
            events = [json.loads(line) for line in lines]
            if "error" in events[-1]:
                assert "Try again" in events[-1]["error"]["message"]
                assert reply.status == 200 or (reply.status, reply.headers["retry-after"]) == (503, "1")
                outcomes.add("retry")
            else:
                assert "".join(event["choices"][0]["text"] for event in events) == right[name]
                outcomes.add("right")

    def kill_and_await_another(victim):
        victim.kill()
        wait_until(lambda: victim not in replicas(cluster) and len(replicas(cluster)) == 2, 120)
        wait_until(lambda: len(by_replica(cluster, "kv_pages")) == 2, 120)

    first, second = replicas(cluster)
    before = tokens_by_replica(cluster)
    with ThreadPoolExecutor(12) as pool:
        clients = pool.map(client, range(12))
        try:
            # By a counter: a tiny model's sequences run too briefly to be seen on both replicas at once.
            wait_until(lambda: len(tokens_by_replica(cluster) - before) == 2)
            kill_and_await_another(first)
            if "retry" not in outcomes:  # it was idle just then. By now the other holds both adapters.
                kill_and_await_another(second)
        finally:
            stop.set()
            list(clients)  # a client's own failure shows in any case
    assert outcomes == {"right", "retry"}
    assert {name: complete(cluster, name, **options).json["choices"][0]["text"] for name in names} == right


@pytest.mark.parametrize(
    ("options", "cause"),
    [(["--replicas", 2, "--admin-key", "a"], "--adapter-dir"), (["--ray-address", "local"], "HOST:PORT")],
)
def test_refusals(tiny, options, cause):
    assert_refused(budwood("serve", tiny.base(), "--port", 0, *options), cause)
