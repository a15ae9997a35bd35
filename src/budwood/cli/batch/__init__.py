"""`budwood batch`. The command joins the rows' runner, their ids, the output file and the check before a resume."""

from budwood.cli.batch.command import batch

__all__ = ["batch"]
