"""What each replica serves, and what it needs for that."""

from typing import Any, NamedTuple

DEFAULT_THREADS = 4  # a replica's, on a cluster whose machines we do not know


class ReplicaPlan(NamedTuple):
    model: str
    options: dict[str, Any]  # for `load`
    adapters: dict[str, str]
    max_queue: int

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
