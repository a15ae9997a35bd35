"""`budwood cache`."""

from typing import Annotated

import typer


def cache(clear: Annotated[bool, typer.Option("--clear", help="Delete it all. It is rebuilt on use.")] = False) -> None:
    """Show the cache of prepared weights and compiled kernels, or clear it."""
    from budwood import cache
    from budwood.machine import format_size

    print(cache.folder())
    total = 0
    for kind in cache.KINDS:
        sizes = cache.clear(kind) if clear else cache.sizes(kind)
        total += sum(sizes)
        print(f"{kind:<14}{len(sizes):>6}{format_size(sum(sizes)):>14}")
    print(f"{'Freed' if clear else 'In all':<20}{format_size(total):>14}")
