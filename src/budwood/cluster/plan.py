"""What each replica serves, and what it needs for that."""

from typing import Any, NamedTuple

THREADS = 4  # a replica's, on a cluster whose machines we do not know


class Plan(NamedTuple):
    model: str
    options: dict[str, Any]  # for `load`
    adapters: dict[str, str]
    max_queue: int

    def settled(self, has_gpus: bool, threads: int = THREADS) -> "Plan":
        """With its threads and its device named, since Ray must set them aside."""
        options = {"threads": threads, "device": "auto"} | self.options
        if options["device"] == "auto":
            options["device"] = "cuda" if has_gpus else "cpu"
        return self._replace(options=options)

    @property
    def resources(self) -> dict[str, int]:
        return {"num_cpus": self.options["threads"], "num_gpus": int(self.options["device"] == "cuda")}
