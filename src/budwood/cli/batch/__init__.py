"""`budwood batch`. The command joins the rows' format and runner, their ids, the output file and the resume's check."""

from budwood.cli.batch.command import batch

__all__ = ["batch"]
