"""How each chunk of a user's X becomes terms: as plain numbers, or through a design."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from fastgd.data.design.columns import FROM_DTYPE, Kinds, split
from fastgd.data.design.design import Design
from fastgd.data.design.levels import Levels
from fastgd.data.design.raw import RawRows, RawTable
from fastgd.data.memory import frames
from fastgd.data.memory.containers import Matrix, as_matrix
from fastgd.data.memory.table import Table


@dataclass(frozen=True)
class Reader:
    """Without a ``design``, every column must be numbers.

    Unless the design ``is_fitted``, it only says which columns are factors and what to do with
    gaps, and each chunk is read in a design of its own.
    """

    design: Design | None = None
    is_fitted: bool = True
    handle_unknown: str = "ignore"

    @classmethod
    def discovering(cls, design: Design | None) -> Self:
        """The reader for more rows of these columns, which may have other levels and gaps."""
        return cls(design, is_fitted=False)

    def table(self, X: Any, y: Any, weights: Any, n_jobs: int | None) -> Table:
        """Check the shapes and types of the user's arguments. There may be no rows."""
        if self.design is None:
            return Table.read(X, y, weights, n_jobs)
        columns = split(X, self.design.is_factor, n_jobs)
        raw = RawTable(columns, y, weights, self.design.missing, n_jobs)
        if self.is_fitted:
            return raw.encoded(self.design, self.handle_unknown)
        own = raw.rows.design(self.design)
        return raw.encoded(own, fills=bool(own.gappy.size))

    def matrix(self, X: Any, n_jobs: int | None) -> Matrix:
        """The rows to predict for, in a fitted design."""
        if self.design is None:
            return as_matrix(X, n_jobs)
        rows = RawRows(split(X, self.design.is_factor, n_jobs), n_jobs)
        return rows.matrix(self.design, self.handle_unknown)


PLAIN = Reader()
ReaderChoice: TypeAlias = Callable[[Iterable[Any]], Reader]  # which is shown the chunks of X


class Encoding(NamedTuple):
    """The parameters that shape a design."""

    categorical_features: Any = FROM_DTYPE
    drop_first: bool = False
    missing: str = "raise"

    @property
    def is_default(self) -> bool:
        """Whether plain numbers need no design."""
        return self.missing == "raise" and isinstance(self.categorical_features, str)

    def choose_reader(self, chunks: Iterable[Any]) -> Reader:
        """The reader for a new fit. It looks at few of the chunks of X, and mostly at one."""
        remaining = iter(chunks)
        first = next(remaining)
        if self.is_default and frames.holds_only_numbers(first):
            return PLAIN
        is_factor, is_inferred = Kinds.find(first, remaining, self.categorical_features)
        if self.missing == "raise" and not is_factor.any():
            return PLAIN
        factors = [Levels.none(flag) for flag in is_inferred[is_factor].tolist()]
        observed = np.zeros((3, np.count_nonzero(~is_factor)))
        blank = Design(is_factor, factors, observed, self.missing, self.drop_first)
        return Reader.discovering(blank)
