"""The Serve application, for a Serve config file and for `budwood serve`."""

from typing import Any

from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.responses import Response

from budwood.cluster.front import make_front
from budwood.cluster.plan import ROUTER_VARIABLES, ReplicaPlan
from budwood.cluster.replica import Replica
from budwood.deployment import over_environment, read_deployment
from budwood.errors import BudwoodError
from budwood.logs import log_to_stderr
from budwood.options import ServeOptions
from budwood.server.access import Access
from budwood.server.app import Delegated
from budwood.server.running import DRAIN_SECONDS

REQUESTS_A_REPLICA = 64  # with more, an adapter spreads to another replica
REQUESTS_IN_INGRESS = 100_000  # no bound of Ray's, since the front keeps its own
QUIET = {"enable_access_log": False, "log_level": "WARNING"}  # the server writes its own line for a request
RAYS_OWN = {"host", "port", "ray_address"}


def replicas_of(plan: ReplicaPlan, count: int) -> serve.Application:
    return serve.deployment(
        Replica,
        num_replicas=count,
        ray_actor_options=plan.resources,
        max_ongoing_requests=REQUESTS_A_REPLICA,
        health_check_period_s=2,
        graceful_shutdown_wait_loop_s=0.2,
        graceful_shutdown_timeout_s=DRAIN_SECONDS,
        logging_config=QUIET,
    ).bind(plan)


class Ingress:
    def __init__(self, replicas: DeploymentHandle, access: Access, plan: ReplicaPlan) -> None:
        log_to_stderr(plan.log_format)
        self._app = make_front(replicas, access, plan.max_queue)

    async def __call__(self, _request: object) -> Response:
        return Delegated(self._app)


def build(arguments: dict[str, Any]) -> serve.Application:
    """The `import_path` of a Serve config file."""
    try:
        written = read_deployment(arguments)
    except BudwoodError as error:
        raise BudwoodError(f"In budwood's args: {error}") from error
    for name in written.serving.keys() & RAYS_OWN:
        raise BudwoodError(f"Ray's own config says where to listen and run, so budwood's args take no {name}.")
    deployment = over_environment(written)
    if not deployment.model:
        raise BudwoodError("Give the argument `model`, or set MODEL_ID.")
    options = ServeOptions(**deployment.serving)
    if not options.api_key and not options.no_auth:
        raise BudwoodError("Set BUDWOOD_API_KEY, or give the argument `no_auth: true` to let anyone in.")
    access = Access.checked(options.api_key, admin_key=None, origins=options.allow_origin, any_host=True)
    plan = ReplicaPlan.of(deployment.model, deployment.load_options(), options)
    replicas = replicas_of(plan.settled(has_gpus=False), options.replicas or 1)
    front = serve.deployment(
        Ingress,
        ray_actor_options={"num_cpus": 0, "runtime_env": {"env_vars": ROUTER_VARIABLES}},
        max_ongoing_requests=REQUESTS_IN_INGRESS,
        logging_config=QUIET,
    )
    return front.bind(replicas, access, plan)
