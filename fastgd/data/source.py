"""The seam between data and solvers: all that a solver may ask of rows.

Rows in memory (``Table``) and on a GPU (``DeviceTable``) are each one ``Chunk``. A stream or a Dask
collection is many. A statistic is a function of one chunk whose values add up with ``+``, so one
function serves every source through ``Source.reduce``.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self, TypeVar

from fastgd.data.moments import Moments
from fastgd.data.polynomial import Basis
from fastgd.kernels.losses import LossShape
from fastgd.kernels.machine.arrays import Floats, Indices

if TYPE_CHECKING:
    from fastgd.data.design.design import Design
    from fastgd.data.memory.table import Table

T = TypeVar("T")
MAX_COLLECTED_VALUES = 2**24  # the most that ``Source.collect`` copies into memory: 134 MB
# ``python -m benchmarks.calibrate`` measures these three.
SPARSE_READ = 5  # the cost of a stored value of a sparse row, in dense values read
PRODUCT_RATE = 40  # the products of a dense row of d values cost d * d over this
FLOAT32_SHARE = 0.6  # of that cost, in float32


class Costs(NamedTuple):
    """What a source's work costs, in dense values read from its own memory."""

    read: float  # a row's gradient, for one target
    products: float  # a row's moments
    sampled: float  # the same for a row of a sample
    host: float = 1.0  # a value's worth of work on the CPU


class Source(Protocol):
    """Rows of terms x, targets y and weights, read a whole pass at a time."""

    @property
    def n_features(self) -> int:
        """The number of the user's columns."""

    @property
    def labels(self) -> list[Any] | None:
        """The names of the user's columns, if they have any."""

    @property
    def target_labels(self) -> list[Any] | None:
        """The names of the targets, if y was a table."""

    @property
    def design(self) -> "Design | None":
        """The map from the user's columns to terms, unless they are all numbers without gaps."""

    @property
    def has_factors(self) -> bool:
        """Whether some terms are levels. ``moments`` then gives its products in blocks."""

    @property
    def n_dropped(self) -> int:
        """The user's rows that were left out for a gap, once they have all been read."""

    @property
    def width(self) -> int:
        """The number of terms."""

    @property
    def n_targets(self) -> int:
        """The number of targets."""

    @property
    def flat(self) -> bool:
        """Whether the user's y was 1-D."""

    @property
    def row_entries(self) -> float:
        """The values stored in a typical row."""

    @property
    def costs(self) -> Costs:
        """What the choice of a strategy goes by."""

    @property
    def n_jobs(self) -> int | None:
        """The host's threads that work on these rows may use."""

    @property
    def repeatable(self) -> bool:
        """Whether there can be a second pass."""

    @property
    def resident(self) -> "Chunk | None":
        """All the rows as one chunk, if they can be counted and sampled without a pass."""

    @property
    def in_memory(self) -> "Table | None":
        """The same, if they are also in the host's memory."""

    def collect(self) -> "Table":
        """All the rows in the host's memory, for a source that ``is_collectable``."""

    def reduce(self, statistic: "Callable[[Chunk], T]") -> T:
        """The sum of a statistic over the chunks, in a fixed order. This is one pass."""

    def map(self, transform: "Callable[[Chunk], Chunk]") -> "Source":
        """The source whose chunks are these, transformed."""

    def moments(self, *, diagonal: bool = False) -> Moments:
        """Means, and the covariance matrix or only its diagonal, of the terms and targets."""

    def target_moments(self) -> Moments:
        """Diagonal moments that cover the targets, without reading X."""

    def gradient(
        self, center: Floats, thetas: Floats, losses: list[LossShape], slopes: bool = True
    ) -> Floats:
        """For each theta, the summed gradient and then the kernel's ``SUMS``.

        Without ``slopes``, only the sums are wanted.
        """

    def in_design(self, design: "Design") -> Self:
        """The rows of a source that is still discovering its design, in this one."""

    def expanded(self, basis: Basis | None) -> Self:
        """The same rows, with polynomial terms in a basis of this kind that suits them."""

    def in_basis(self, basis: Basis | None) -> Self:
        """The same rows, with polynomial terms in exactly this basis."""


class Chunk(Source, Protocol):
    """Rows that are all at hand. Arrays with an entry for each row are NumPy's."""

    @property
    def n_rows(self) -> int:
        """The number of rows."""

    @property
    def weight(self) -> float:
        """The sum of the weights."""

    @property
    def row_weights(self) -> Floats:
        """The weight of each row, or an empty array if all are 1."""

    def spread(self, count: int, run: int = 1) -> Self:
        """A sample of about ``count`` rows from all over the chunk, the same at every call."""

    def with_weights(self, weights: Floats) -> Self:
        """The same rows with other weights."""

    def for_target(self, target: int) -> Self:
        """The same rows with only one of the targets."""

    def without_targets(self) -> Self:
        """The same rows with y = 0, whose gradient is a product with the Hessian."""

    def residuals(self, center: Floats, thetas: Floats) -> Floats:
        """Prediction less target for each row, with a column for each target."""

    def term_moments(self, terms: Indices) -> Moments:
        """The moments of only these terms, and of the targets."""

    def rough_moments(self) -> Moments | None:
        """Moments from products in float32, where those are quicker and do not overflow."""

    def sparse_pattern(self) -> tuple[Indices, Indices] | None:
        """CSR's ``indptr`` and ``indices`` for the terms, if they are stored that way."""

    def copy_terms(self) -> "Table":
        """A copy in the host's memory, with the terms as its columns."""


class WithoutDesign:
    """The part of ``Source`` that concerns designs, for rows that are plain numbers."""

    @property
    def design(self) -> "Design | None":
        """There is none."""
        return None

    @property
    def has_factors(self) -> bool:
        """Whether the design has any."""
        return self.design is not None and bool(self.design.factors)

    @property
    def n_dropped(self) -> int:
        """No row is left out."""
        return 0

    def in_design(self, design: "Design") -> Self:
        """Plain numbers cannot take one up."""
        raise TypeError("These rows were not read through a design.")


def is_mostly_empty(source: Source) -> bool:
    """Whether rows store so few values that working on those alone beats whole vectors."""
    return source.row_entries < 0.15 * source.width


def is_collectable(source: Source, n_rows: int) -> bool:
    """Whether the rows are in memory, or can be read once more into a copy of moderate size."""
    values = n_rows * (source.row_entries + source.n_targets)
    return source.in_memory is not None or (source.repeatable and values <= MAX_COLLECTED_VALUES)


def product_work(entries: float, sparse: bool) -> float:
    """The cost of one row's products, in dense values read."""
    return entries * entries * (2.0 if sparse else 1 / PRODUCT_RATE)


def costs_on_cpu(source: Source) -> Costs:
    """The costs of the kernels. A sample's products are taken in float32."""
    d, entries, sparse = source.width, source.row_entries, is_mostly_empty(source)
    products = entries + product_work(entries if sparse else d, sparse)
    read = 4 + entries * (SPARSE_READ if entries < d else 1)
    return Costs(read, products, FLOAT32_SHARE * products)
