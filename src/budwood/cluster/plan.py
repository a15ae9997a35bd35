"""What each replica serves, and what it needs for that."""

from typing import Any, NamedTuple

from budwood.errors import BudwoodError
from budwood.options import ServeOptions

DEFAULT_THREADS = 4  # a replica's, on a cluster whose machines we do not know

# For the front's process. Ray goes on counting a request whose client left before a replica took it, and so shuns
# that replica until the count is too old to trust.
ROUTER_VARIABLES = {"RAY_SERVE_QUEUE_LENGTH_CACHE_TIMEOUT_S": "1"}


class ReplicaPlan(NamedTuple):
    model: str
    options: dict[str, Any]  # for `load`
    max_queue: int
    log_format: str

    @classmethod
    def of(cls, model: str, loading: dict[str, Any], serving: ServeOptions) -> "ReplicaPlan":
        if serving.admin_key:
            raise BudwoodError("Replicas take no --admin-key. Add and replace their adapters in --adapter-dir.")
        if serving.playground:
            raise BudwoodError("Replicas have no playground. Use `budwood play`.")
        return cls(model, loading, serving.max_queue, serving.log_format)

    def settled(self, *, has_gpus: bool, threads: int = DEFAULT_THREADS) -> "ReplicaPlan":
        """With its threads and its device named, since Ray must set them aside."""
        options = {"threads": threads, "device": "auto"} | self.options
        if options["device"] == "auto":
            options["device"] = "cuda" if has_gpus else "cpu"
        return self._replace(options=options)

    @property
    def cpus(self) -> int:
        return self.options["threads"]

    @property
    def gpus(self) -> int:
        return 1 if self.options["device"] == "cuda" else 0

    @property
    def resources(self) -> dict[str, int]:
        """As Ray names them."""
        return {"num_cpus": self.cpus, "num_gpus": self.gpus}
