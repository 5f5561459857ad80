"""A ``Source`` made of many tables. Every operation is a sum, so it is the sum over the tables."""

import copy
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from operator import methodcaller
from typing import Any, Self, TypeVar

from fastgd.data.design.design import Design
from fastgd.data.design.reader import Reader
from fastgd.data.memory.table import Table
from fastgd.data.moments import Moments
from fastgd.data.polynomial import Basis
from fastgd.data.source import Chunk, WithoutDesign, costs_on_cpu
from fastgd.kernels.losses import LossShape
from fastgd.kernels.machine.arrays import Floats

T = TypeVar("T")


def _apply(
    statistic: Callable[[Chunk], T],
    basis: Basis | None,
    settled: bool,
    transforms: tuple[Callable[[Chunk], Chunk], ...],
    table: Table,
) -> T:
    # Until the first pass has seen every row, each table expands in a basis that suits itself.
    chunk: Chunk = table.in_basis(basis) if settled else table.expanded(basis)
    for transform in transforms:
        chunk = transform(chunk)
    return statistic(chunk)


def _listed_copy(chunk: Chunk) -> list[Table]:
    return [chunk.copy_terms()]


class Blocks(WithoutDesign, ABC):
    """Subclasses say how to reach the tables."""

    n_features: int
    n_targets: int
    n_jobs: int | None
    flat: bool
    labels: list[Any] | None
    target_labels: list[Any] | None
    reader: Reader
    density: float = 1.0
    repeatable: bool = True
    resident = None
    in_memory = None
    _basis: Basis | None = None
    _settled = False
    _transforms: tuple[Callable[[Chunk], Chunk], ...] = ()
    costs = property(costs_on_cpu)

    @abstractmethod
    def total(self, function: Callable[[Table], T]) -> T:
        """Add up a function's values over the tables that have rows, in a fixed order."""

    @abstractmethod
    def for_each(self, function: Callable[[Table], None], shuffle_key: int | None = None) -> None:
        """Call a function on each table that has rows, in turn and in this thread.

        Given a key, a source that can be read in any order mixes the rows of its tables.
        """

    @property
    def design(self) -> Design | None:
        """The reader's. While that is still discovering levels and gaps, it has none of them."""
        return self.reader.design

    @property
    def width(self) -> int:
        """The number of terms."""
        if self.design is not None:
            return self.design.width(self._basis)
        return self.n_features if self._basis is None else self._basis.width

    @property
    def row_entries(self) -> float:
        """The values stored in a typical row."""
        if self.design is not None:
            return self.width - sum(len(levels) - 1 for levels in self.design.factors)
        return self.width * (self.density if self._basis is None else 1.0)

    def in_design(self, design: Design) -> Self:
        """The same rows, each table of which is read in this design."""
        other = copy.copy(self)
        other.reader = Reader(design)
        return other

    def expanded(self, basis: Basis | None) -> Self:
        """The same rows, in a basis of this kind that the first pass chooses."""
        other = copy.copy(self)
        other._basis, other._settled = basis, False
        return other

    def in_basis(self, basis: Basis | None) -> Self:
        """The same rows, with polynomial terms in this basis."""
        other = self.expanded(basis)
        other._settled = True
        return other

    def reduce(self, statistic: Callable[[Chunk], T]) -> T:
        """The sum of a statistic over the chunks, in a fixed order."""
        preparation = self._basis, self._settled, self._transforms
        return self.total(functools.partial(_apply, statistic, *preparation))

    def map(self, transform: Callable[[Chunk], Chunk]) -> Self:
        """The source whose chunks are these, transformed as each is read."""
        other = copy.copy(self)
        other._transforms += (transform,)
        return other

    def collect(self) -> Table:
        """A copy of all the rows."""
        first, *others = self.reduce(_listed_copy)
        return first.stack(others)

    def moments(self, *, diagonal: bool = False) -> Moments:
        """Means, and the covariance matrix or only its diagonal, of the terms and targets."""
        return self.reduce(methodcaller("moments", diagonal=diagonal))

    def target_moments(self) -> Moments:
        """Diagonal moments that cover the targets."""
        return self.total(Table.target_moments)

    def gradient(
        self, center: Floats, thetas: Floats, losses: list[LossShape], slopes: bool = True
    ) -> Floats:
        """For each theta, the summed gradient and then the kernel's ``SUMS``."""
        return self.reduce(methodcaller("gradient", center, thetas, losses, slopes))
