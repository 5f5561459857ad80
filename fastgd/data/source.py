"""The seam between data and solvers. Arrays, streams, Dask and GPUs each supply these."""

from typing import NamedTuple, Protocol, Self

from fastgd.data.moments import Moments
from fastgd.data.polynomial import Basis
from fastgd.kernels.losses import Loss
from fastgd.kernels.machine.arrays import Floats, Indices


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


class Costs(NamedTuple):
    """What a source's work costs, in dense values read from its own memory."""

    read: float  # a row's gradient, for one target
    products: float  # a row's moments
    sampled: float  # the same for a row of a sample
    host: float = 1.0  # a value's worth of work on the CPU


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
    def costs(self) -> Costs:
        """What the choice of a strategy goes by."""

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
        """For each theta, the summed gradient and then the kernel's ``SUMS``.

        Without ``slopes``, only the sums are wanted.
        """

    def in_basis(self, basis: Basis | None) -> Self:
        """The same rows, with polynomial terms in this basis."""


def is_mostly_empty(source: Source) -> bool:
    """Whether rows store so few values that working on those alone beats whole vectors."""
    return source.row_entries < 0.15 * source.width


def product_work(entries: float, sparse: bool) -> float:
    """The cost of one row's products, in dense values read."""
    return entries * entries * (2.0 if sparse else 1 / 40)


def costs_on_cpu(source: Source) -> Costs:
    """The costs of the kernels. A sample's products are taken in float32."""
    d, entries, sparse = source.width, source.row_entries, is_mostly_empty(source)
    products = entries + product_work(entries if sparse else d, sparse)
    return Costs(4 + entries * (8 if entries < d else 1), products, 0.6 * products)
