"""`budwood serve`."""

import logging
from pathlib import Path
from typing import Annotated, Any

import typer

from budwood.cli.options import ADAPTERS, LOADING, SERVING, read_pairs, with_options
from budwood.deployment import Deployment, over_environment
from budwood.errors import BudwoodError
from budwood.logs import log_to_stderr
from budwood.options import ServeOptions

log = logging.getLogger("budwood")

CONFIG_HELP = "A TOML file with the model, the adapters and any option. Options and variables override it."


@with_options(serving=SERVING, loading=LOADING | ADAPTERS)
def serve(
    model: Annotated[str | None, typer.Argument(metavar="[MODEL]", help="By default, from MODEL_ID.")] = None,
    config: Annotated[Path | None, typer.Option(metavar="FILE", envvar="BUDWOOD_CONFIG", help=CONFIG_HELP)] = None,
    *,
    serving: dict[str, Any],
    loading: dict[str, Any],
) -> None:
    """Serve MODEL and its adapters to OpenAI, TGI, Inference Endpoints and SageMaker clients.

    Each option is also a variable, such as BUDWOOD_API_KEY.
    """
    from budwood.cli.config_file import read_config

    adapters = read_pairs("--adapter", loading.pop("adapter", None))
    given = over_environment(Deployment(model, loading, adapters, serving))
    deployment = read_config(config).under(given) if config else given
    if not deployment.model:
        raise BudwoodError("Name a model, or set MODEL_ID.")
    options = ServeOptions(**deployment.serving)
    log_to_stderr(options.log_format)
    _serve(deployment.model, deployment.load_options(), options)


def _serve(model: str, loading: dict[str, Any], options: ServeOptions) -> None:
    from budwood.server import running
    from budwood.server.access import PLAYGROUND, Access, is_loopback
    from budwood.server.app import import_playground, make_app

    is_exposed = not is_loopback(options.host)
    access = Access.checked(options.api_key, options.admin_key, options.allow_origin, any_host=is_exposed)
    if is_exposed and not access.api_keys and not options.no_auth:
        raise BudwoodError(f"Other machines can reach {options.host}. Give --api-key, or --no-auth to let anyone in.")
    if options.replicas or options.ray_address:
        from budwood.cluster.launch import serve_replicas
        from budwood.cluster.plan import ReplicaPlan

        plan = ReplicaPlan.of(model, loading, options)
        with running.bind(options.host, options.port) as listener:
            return serve_replicas(listener, access, plan, count=options.replicas or 1, address=options.ray_address)
    if options.playground and is_exposed and not access.api_keys:
        raise BudwoodError("Beyond loopback, the playground needs --api-key as its password.")
    if options.playground:
        import_playground()
    from budwood.loading.load import load

    with running.bind(options.host, options.port) as listener, load(model, **loading) as loaded:
        app = make_app(loaded, access, options.max_queue, with_playground=options.playground)
        if options.playground:
            log.info("The playground is at %s%s/", running.address(listener), PLAYGROUND)
        running.run(app, listener)
