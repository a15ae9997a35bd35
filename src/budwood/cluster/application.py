"""The Serve application, for a Serve config file and for `budwood serve`."""

from typing import Any

from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.responses import Response

from budwood import environment
from budwood.cluster.front import make_front
from budwood.cluster.plan import ReplicaPlan
from budwood.cluster.replica import Replica
from budwood.errors import BudwoodError, suggestion
from budwood.options import OPTIONS
from budwood.server.access import Access
from budwood.server.app import Delegated
from budwood.server.running import DRAIN_SECONDS
from budwood.settings import MAX_QUEUE, POSITIVE, SWITCH, read_value

REQUESTS_A_REPLICA = 64  # with more, an adapter spreads to another replica
REQUESTS_IN_INGRESS = 100_000  # no bound of Ray's, since the front keeps its own
QUIET = {"enable_access_log": False, "log_level": "WARNING"}  # the server writes its own line for a request
OWN_ARGUMENTS = ("model", "adapters", "replicas", "max_queue", "allow_origin", "no_auth")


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
    def __init__(self, replicas: DeploymentHandle, access: Access, max_queue: int) -> None:
        self._app = make_front(replicas, access, max_queue)

    async def __call__(self, _request: object) -> Response:
        return Delegated(self._app)


def build(arguments: dict[str, Any]) -> serve.Application:
    """The `import_path` of a Serve config file."""
    known = (*OWN_ARGUMENTS, *OPTIONS)
    for name in arguments.keys() - known:
        raise BudwoodError(f"budwood takes no argument {name!r}.{suggestion(name, known)}")
    model = arguments.get("model") or environment.model_name()
    if not model:
        raise BudwoodError("Give the argument `model`, or set MODEL_ID.")
    options = environment.load_options() | {name: arguments[name] for name in OPTIONS if name in arguments}
    count = read_value("replicas", arguments.get("replicas", 1), POSITIVE)
    max_queue = read_value("max_queue", arguments.get("max_queue", MAX_QUEUE), POSITIVE)
    access = _read_access(arguments)
    plan = ReplicaPlan(model=model, options=options, adapters=arguments.get("adapters") or {}, max_queue=max_queue)
    replicas = replicas_of(plan.settled(has_gpus=False), count)
    front = serve.deployment(
        Ingress, ray_actor_options={"num_cpus": 0}, max_ongoing_requests=REQUESTS_IN_INGRESS, logging_config=QUIET
    )
    return front.bind(replicas, access, max_queue)


def _read_access(arguments: dict[str, Any]) -> Access:
    no_auth = read_value("no_auth", arguments.get("no_auth", False), SWITCH)
    keys = environment.api_keys()
    if not keys and not no_auth:
        raise BudwoodError("Set BUDWOOD_API_KEY, or give the argument `no_auth: true` to let anyone in.")
    origins = arguments.get("allow_origin") or ()
    if isinstance(origins, str):
        origins = [origins]
    return Access.checked(keys, admin_key=None, origins=origins, any_host=True)
