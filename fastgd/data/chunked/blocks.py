"""A ``Source`` made of many tables. Every operation is a sum, so it is the sum over the tables."""

import copy
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Self, TypeVar

from fastgd.data.memory.table import Table
from fastgd.data.moments import Moments
from fastgd.data.polynomial import Basis
from fastgd.data.source import Bend, View, costs_on_cpu
from fastgd.kernels.losses import Loss
from fastgd.kernels.machine.arrays import Floats

T = TypeVar("T")


def _call(method: str, basis: Basis | None, settled: bool, options: Any, table: Table) -> Any:
    # Until the first pass has seen every row, each table expands in a basis that suits itself.
    table = table.in_basis(basis) if settled else table.expanded(basis)
    return getattr(table, method)(**options)


class Blocks(ABC):
    """Subclasses say how to reach the tables."""

    n_features: int
    n_targets: int
    flat: bool
    labels: list[Any] | None
    density: float = 1.0
    repeatable: bool = True
    n_rows: int | None = None
    _basis: Basis | None = None
    _settled = False
    costs = property(costs_on_cpu)

    @abstractmethod
    def total(self, function: Callable[[Table], T]) -> T:
        """Add up a function's values over the tables that have rows, in a fixed order."""

    @abstractmethod
    def for_each(self, function: Callable[[Table], None]) -> None:
        """Call a function on each table that has rows, in turn and in this thread."""

    @property
    def width(self) -> int:
        """The number of terms."""
        return self.n_features if self._basis is None else self._basis.width

    @property
    def row_entries(self) -> float:
        """The values stored in a typical row."""
        return self.width * (self.density if self._basis is None else 1.0)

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

    def _total(self, method: str, **options: Any) -> Any:
        return self.total(functools.partial(_call, method, self._basis, self._settled, options))

    def moments(
        self, *, diagonal: bool = False, bend: Bend | None = None, view: View | None = None
    ) -> Moments:
        """Means, and the covariance matrix or only its diagonal, of the terms and targets."""
        found: Moments = self._total("moments", diagonal=diagonal, bend=bend, view=view)
        return found

    def target_moments(self) -> Moments:
        """Diagonal moments that cover the targets."""
        return self.total(Table.target_moments)

    def gradient(
        self, center: Floats, thetas: Floats, losses: list[Loss], slopes: bool = True
    ) -> Floats:
        """For each theta, the summed gradient and then the kernel's ``SUMS``."""
        sums: Floats = self._total(
            "gradient", center=center, thetas=thetas, losses=losses, slopes=slopes
        )
        return sums
