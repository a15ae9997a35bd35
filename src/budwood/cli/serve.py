"""`budwood serve`."""

from typing import Annotated, Any

import typer

from budwood import environment
from budwood.cli.options import ADAPTERS, LOADING, open_model, read_loading, with_options
from budwood.errors import BudwoodError
from budwood.settings import MAX_QUEUE

API_KEY_HELP = "Clients must send this key. Repeat it to give each tenant its own. Also BUDWOOD_API_KEY."


def _option(name: str, meaning: str, placeholder: str | None = None, **more: Any) -> Any:
    return typer.Option(
        f"--{name}", help=meaning, metavar=placeholder, envvar=f"BUDWOOD_{name.upper().replace('-', '_')}", **more
    )


@with_options(loading=LOADING | ADAPTERS)
def serve(
    model: Annotated[str | None, typer.Argument(metavar="[MODEL]", help="By default, from MODEL_ID.")] = None,
    host: Annotated[str, _option("host", "The address to listen on.", "ADDRESS")] = "127.0.0.1",
    port: Annotated[int, _option("port", "0 takes a free one.", "N", min=0, max=65535)] = 8080,
    api_key: Annotated[list[str] | None, typer.Option(metavar="KEY", help=API_KEY_HELP)] = None,
    admin_key: Annotated[str | None, _option("admin-key", "Lets its holder load and unload adapters.", "KEY")] = None,
    no_auth: Annotated[bool, _option("no-auth", "Listen beyond loopback with no key.")] = False,
    allow_origin: Annotated[list[str] | None, _option("allow-origin", "Let this site's pages call.", "URL")] = None,
    max_queue: Annotated[int, _option("max-queue", "Sequences in flight before a 429.", "N", min=1)] = MAX_QUEUE,
    playground: Annotated[bool, _option("playground", "Also serve the playground, at /playground.")] = False,
    replicas: Annotated[int | None, _option("replicas", "Run this many copies, on Ray.", "N", min=1)] = None,
    ray_address: Annotated[str | None, _option("ray-address", "Run them on this Ray cluster.", "HOST:PORT")] = None,
    *,
    loading: dict[str, Any],
) -> None:
    """Serve MODEL and its adapters to OpenAI, TGI, Inference Endpoints and SageMaker clients."""
    from budwood.server import running
    from budwood.server.access import Access, is_loopback
    from budwood.server.app import import_playground, make_app

    name = model or environment.model_name()
    if not name:
        raise BudwoodError("Name a model, or set MODEL_ID.")
    is_exposed = not is_loopback(host)
    access = Access.checked(api_key or environment.api_keys(), admin_key, allow_origin or (), any_host=is_exposed)
    if is_exposed and not access.api_keys and not no_auth:
        raise BudwoodError(f"Other machines can reach {host}. Give --api-key, or --no-auth to let anyone in.")
    if replicas or ray_address:
        from budwood.cluster.launch import serve_replicas
        from budwood.cluster.plan import ReplicaPlan

        if admin_key:
            raise BudwoodError("Replicas take no --admin-key. Add and replace their adapters in --adapter-dir.")
        if playground:
            raise BudwoodError("Replicas have no playground. Use `budwood play`.")
        with running.bind(host, port) as listener:
            options, adapters = read_loading(loading)
            plan = ReplicaPlan(model=name, options=options, adapters=adapters, max_queue=max_queue)
            return serve_replicas(listener, access, plan, count=replicas or 1, address=ray_address)
    if playground and is_exposed and not access.api_keys:
        raise BudwoodError("Beyond loopback, the playground needs --api-key as its password.")
    if playground:
        import_playground()
    with running.bind(host, port) as listener, open_model(name, loading) as loaded:
        running.run(make_app(loaded, access, max_queue, with_playground=playground), listener)
