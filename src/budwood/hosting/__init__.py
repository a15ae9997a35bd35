"""budwood on a host whose own packages must stay as they are: the `handler.py` that `init` writes, and its worker."""
