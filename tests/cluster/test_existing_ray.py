"""Joining a Ray that is already running, by its address and with the documented config file."""

import json
import os
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import yaml
from support.commands import Server, assert_refused, budwood, serving_process, wait_until
from support.real import ROOT

from budwood import BudwoodError

HOLD = """
import json, os, sys
from budwood.cluster.launch import local_ray
with local_ray(2) as address:
    print(json.dumps([address, {k: v for k, v in os.environ.items() if k.startswith("RAY_")}]), flush=True)
    sys.stdin.read()
"""
BODY = {"prompt": "Once", "max_tokens": 8}


@pytest.fixture(scope="module")
def ray():
    """Its address, and the variables that hold its token."""
    patient = os.environ | {"RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "30"}  # Ray kills a proxy that starts slowly
    command = [sys.executable, "-c", HOLD]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=patient) as process:
        yield json.loads(process.stdout.readline())


def test_by_address(ray, tiny, model, tmp_path):
    (address, variables), options = ray, ("--threads", 1, "--quantize", "none")
    assert_refused(
        budwood("serve", tmp_path, "--port", 0, "--ray-address", address, *options, **variables), str(tmp_path)
    )
    with serving_process(tiny.base(), "--ray-address", address, *options, **variables) as server:
        reply = server.call("/v1/completions", BODY)
    assert reply.json["choices"][0]["text"] == model.generate("Once", max_new_tokens=8).text


def test_the_config_file(ray, tiny, model, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        server = Server(probe.getsockname()[1])
    tiny.copy(tiny.adapter("plain"), tmp_path / "one")
    config = yaml.safe_load((ROOT / "docs" / "serve-config.yaml").read_text())
    application, config["http_options"] = config["applications"][0], {"host": "127.0.0.1", "port": server.port}
    application["args"] |= {"model": str(tiny.base()), "adapter_dir": str(tmp_path), "threads": 1, "quantize": "none"}
    application["runtime_env"] = {"env_vars": {"BUDWOOD_API_KEY": "key", "HOME": str(Path.home())}}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))

    def is_up():
        with suppress(OSError):
            return server.call("/health").status == 200

    command = [Path(sys.executable).with_name("serve"), "run", "--address", ray[0], tmp_path / "config.yaml"]
    with subprocess.Popen(command, env=os.environ | ray[1]) as process:
        try:
            wait_until(is_up, 120)
            reply = server.call("/v1/completions", BODY | {"model": "one", "stream": True}, Authorization="Bearer key")
            assert server.call("/v1/completions", BODY).status == 401
        finally:
            process.kill()
    events = [json.loads(line[6:]) for line in reply.text.splitlines() if line.startswith("data: {")]
    assert (
        "".join(e["choices"][0]["text"] for e in events) == model.generate("Once", adapter="one", max_new_tokens=8).text
    )


@pytest.mark.parametrize(("arguments", "cause"), [({}, "BUDWOOD_API_KEY"), ({"quantise": "nf4"}, "mean 'quantize'")])
def test_a_config_that_is_open_or_misspelt(arguments, cause):
    from budwood.cluster.application import build

    with pytest.raises(BudwoodError, match=cause):
        build({"model": "any"} | arguments)
