"""The seam between data and solvers. Arrays, streams, Dask and GPUs each supply these."""

from typing import NamedTuple, Protocol, Self

from fastgd.data.moments import Moments
from fastgd.data.polynomial import Basis
from fastgd.kernels.arrays import Floats, Indices
from fastgd.kernels.losses import Loss


class Bend(NamedTuple):
    """Weights each row by the second derivative of its loss at ``theta``."""

    center: Floats
    theta: Floats
    target: int
    loss: Loss
    damping: float


class View(NamedTuple):
    """Other columns to take moments of: a choice of the terms, or combinations of them."""

    center: Floats
    columns: Indices | None = None
    combinations: Floats | None = None


class Source(Protocol):
    """Rows of terms x, targets y and weights, read a whole pass at a time."""

    @property
    def width(self) -> int:
        """The number of terms."""

    @property
    def n_targets(self) -> int:
        """The number of targets."""

    @property
    def n_rows(self) -> int | None:
        """The number of rows, where that is known without a pass."""

    @property
    def row_entries(self) -> float:
        """The values stored in a typical row."""

    @property
    def repeatable(self) -> bool:
        """Whether there can be a second pass."""

    def moments(
        self, *, diagonal: bool = False, bend: Bend | None = None, view: View | None = None
    ) -> Moments:
        """Means, and the covariance matrix or only its diagonal, of the terms and targets."""

    def gradient(
        self, center: Floats, thetas: Floats, losses: list[Loss], slopes: bool = True
    ) -> Floats:
        """For each theta, the summed gradient and then the sums of ``kernels.gradient``.

        Without ``slopes``, only the sums are wanted.
        """

    def in_basis(self, basis: Basis | None) -> Self:
        """The same rows, with polynomial terms in this basis."""


def is_mostly_empty(source: Source) -> bool:
    """Whether rows store so few values that working on those alone beats whole vectors."""
    return source.row_entries < 0.15 * source.width
