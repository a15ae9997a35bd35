"""Finding and reading bases and adapters."""
