"""`budwood play`."""

import logging
from typing import Annotated, Any

import typer

from budwood.cli.options import ADAPTERS, LOADING, ModelName, open_model, with_options
from budwood.errors import BudwoodError

log = logging.getLogger("budwood")


@with_options(loading=LOADING | ADAPTERS)
def play(
    model: ModelName,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0 takes a free one.")] = 7860,
    share: Annotated[bool, typer.Option("--share", help="Also give a public link, through Gradio's tunnel.")] = False,
    password: Annotated[
        str | None, typer.Option(metavar="TEXT", envvar="BUDWOOD_PASSWORD", help="Needed beyond loopback.")
    ] = None,
    *,
    loading: dict[str, Any],
) -> None:
    """Try MODEL in the browser, beside its base."""
    from budwood.server import running
    from budwood.server.access import PLAYGROUND, Access, is_loopback
    from budwood.server.app import import_playground, make_app

    password = (password or "").strip()
    if not password and (share or not is_loopback(host)):
        raise BudwoodError("Other people could reach this playground. Give it a --password.")
    playground = import_playground()
    with running.bind(host, port) as listener, open_model(model, loading) as loaded:
        app = make_app(loaded, Access((password,) if password else ()), with_playground=True)
        if share:
            _host, bound_port, *_ = listener.getsockname()
            log.info("The public link is %s%s/", playground.share(bound_port), PLAYGROUND)
        log.info("Open %s%s/", running.address(listener), PLAYGROUND)
        running.run(app, listener)
