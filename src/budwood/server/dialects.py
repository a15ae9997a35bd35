"""Which protocol's shape an error has."""

from enum import Enum, auto


class Dialect(Enum):
    TGI = auto()
    OPENAI = auto()
    ANTHROPIC = auto()

    @classmethod
    def of(cls, path: str) -> "Dialect":
        if path.startswith("/v1/messages"):
            return cls.ANTHROPIC
        return cls.OPENAI if path.startswith(("/v1/", "/classify")) else cls.TGI
