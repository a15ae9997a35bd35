"""The options of the commands that read a data file."""

from typing import Annotated

import typer

FORMATS = "JSON Lines, a JSON array, CSV or Parquet."
Columns = Annotated[
    list[str] | None,
    typer.Option("--column", metavar="ROLE=NAME", help="The column for a role, such as input=ticket. Repeatable."),
]
System = Annotated[str | None, typer.Option(metavar="TEXT", help="A system message, in place of the rows' own.")]
Raw = Annotated[bool, typer.Option("--raw", help="Skip the chat template and the recipe's format.")]
