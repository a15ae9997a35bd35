"""`budwood serve` with replicas. Ray reads its settings on import, so it is imported only after they are made."""

import logging
import os
import secrets
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from budwood.cluster.plan import DEFAULT_THREADS, ROUTER_VARIABLES, ReplicaPlan
from budwood.errors import BudwoodError, LoadError, first_line, needs_extra
from budwood.loading.load import load
from budwood.machine import usable_cores
from budwood.server import running
from budwood.server.access import Access

log = logging.getLogger("budwood")

OBJECT_STORE_BYTES = 200_000_000  # only requests and replies pass through it


@contextmanager
def local_ray(cpus: int) -> Iterator[str]:
    """A Ray that contacts nothing beyond loopback, and takes no call without its token. Gives its address."""
    home = str(Path.home())
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as private:  # sockets need a short path
        # Without this file in its home, Ray asks the clouds' metadata addresses, even with usage reports off.
        (Path(private) / "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(
            RAY_USAGE_STATS_ENABLED="0",
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # otherwise it probes a public address to learn its own
            RAY_AUTH_MODE="token",  # replicas bind a port on every interface
            RAY_AUTH_TOKEN=secrets.token_hex(32),
            RAY_DEDUP_LOGS="0",
        )
        with needs_extra("cluster", "--replicas"):
            import ray.serve
        try:
            os.environ["HOME"] = private
            started = ray.init(
                "local", num_cpus=cpus, include_dashboard=False, object_store_memory=OBJECT_STORE_BYTES,
                runtime_env={"env_vars": {"HOME": home}}, logging_level=logging.ERROR, _temp_dir=private,
            )  # fmt: skip
            os.environ["HOME"] = home
            yield started.address_info["address"]
        finally:
            os.environ["HOME"] = home
            ray.shutdown()


@contextmanager
def joined_ray(address: str) -> Iterator[str]:
    if address == "local" or "://" in address:
        raise BudwoodError("--ray-address takes a cluster's HOST:PORT, or `auto`. Run budwood on one of its nodes.")
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_DEDUP_LOGS="0")
    with needs_extra("cluster", "--ray-address"):
        import ray.serve
    try:
        ray.init(address, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise BudwoodError(f"Cannot join Ray at {address}: {first_line(error)}") from error
    try:
        yield address
    finally:
        ray.shutdown()


def _loading_fault(plan: ReplicaPlan) -> str | None:
    """Loads the model once, so that a fault is one message and not a loop of restarts. It also fills the cache."""
    try:
        load(plan.model, **plan.options).close()
    except BudwoodError as error:
        return str(error)
    return None


def serve_replicas(listener: socket.socket, access: Access, plan: ReplicaPlan, count: int, address: str | None) -> None:
    default_threads = DEFAULT_THREADS if address else max(1, usable_cores() // count)
    threads = plan.options.get("threads", default_threads)
    if threads < 1:
        raise BudwoodError("threads must be at least 1.")
    os.environ.update(ROUTER_VARIABLES)
    with joined_ray(address) if address else local_ray(count * threads):
        import ray
        from ray import serve

        from budwood.cluster.application import QUIET, replicas_of
        from budwood.cluster.front import make_front

        gpus = ray.cluster_resources().get("GPU", 0)
        plan = plan.settled(has_gpus=gpus > 0, threads=threads)
        if plan.gpus * count > gpus and not address:  # a cluster may still grow
            raise BudwoodError(f"Each replica needs a GPU, and there are {gpus:.0f}. Ask for fewer, or --device cpu.")
        log.info("Asking Ray for replicas: %d, each with %d CPUs and %d GPUs.", count, plan.cpus, plan.gpus)
        trial_load = ray.remote(max_calls=1, **plan.resources)(_loading_fault)
        fault = ray.get(trial_load.remote(plan))
        if fault:
            raise LoadError(fault)
        logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.WARNING)
        name = f"budwood-{secrets.token_hex(4)}"
        serve.start(proxy_location="Disabled", logging_config=QUIET)
        try:
            replicas = serve.run(replicas_of(plan, count), name=name, route_prefix=None)
            running.run(make_front(replicas, access, plan.max_queue), listener)
        finally:
            serve.delete(name)
            if address:
                remaining = serve.status()
                if not remaining.applications and not remaining.proxies:
                    serve.shutdown()  # or the cluster's next application would find Serve with no proxy
