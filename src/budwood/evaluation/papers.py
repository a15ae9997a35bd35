"""The rows of a data file that can be scored, whatever kind of fine-tune they are for."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import islice

from budwood.api import Finetune
from budwood.data.reader import Reader
from budwood.data.rows import Row
from budwood.errors import BudwoodError, RequestError
from budwood.evaluation.cases import Case
from budwood.evaluation.metrics import Metric


class Paper(ABC):
    def __init__(self, reader: Reader, first: Finetune, limit: int | None) -> None:
        """The `first` fine-tune's recipe decides how the rows are described."""
        self._reader = reader
        self._limit = limit
        self.kind = first.kind
        self.description = reader.survey(first, limit).describe(reader.name)
        self.cases: dict[int, Case] = {}  # by the row's index
        self.unreadable: dict[int, str] = {}  # why the other rows are none
        self.places: list[str] = []  # of every row
        for index, row in enumerate(self._rows()):
            self.places.append(row.place)
            try:
                self.cases[index] = self._case(row, first)
            except RequestError as error:
                self.unreadable[index] = str(error)
        if not self.cases:
            raise BudwoodError(f"No row of {reader.name} can be scored. {self.unreadable[0]}")

    @abstractmethod
    def _case(self, row: Row, first: Finetune) -> Case:
        """Raises RequestError for a row that is none."""

    @abstractmethod
    def metrics(self) -> list[Metric]:
        """The first is the best to rank by."""

    @abstractmethod
    def labels(self) -> dict[str, str]:
        """Each as it is compared, and as it is spelt. Empty unless each row has one of a few."""

    def _rows(self) -> Iterator[Row]:
        return islice(self._reader.rows(), self._limit)

    def rows(self) -> Iterator[tuple[int, Row]]:
        """Those that are cases, read anew, with their indices."""
        return ((index, row) for index, row in enumerate(self._rows()) if index in self.cases)
