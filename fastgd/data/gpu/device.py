"""CuPy arrays and PyTorch CUDA tensors, as a ``Source``. Only sums over rows reach the host."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import numpy as np

from fastgd.data.cells import LARGEST, describe, is_tensor, place, precision_of
from fastgd.data.gpu.launch import MOST_PRODUCT_COLUMNS, Gradient, get_cupy, sum_products
from fastgd.data.memory.containers import as_values, check_shape, check_targets
from fastgd.data.memory.features import NO_ROWS
from fastgd.data.memory.table import Table
from fastgd.data.moments import Moments, surveyed
from fastgd.data.polynomial import Basis
from fastgd.data.source import Chunk, Costs, WithoutDesign
from fastgd.kernels.losses import LossShape
from fastgd.kernels.machine.arrays import Floats, Indices
from fastgd.kernels.sums.gradient import SUM_UZ, SUMS
from fastgd.lazy import lazy

T = TypeVar("T")
_BLOCK_VALUES = 2**26  # of the float64 copies that matrix products are given


def is_on_device(X: Any) -> bool:
    """Whether this is an array in a GPU's memory."""
    if is_tensor(X):
        return bool(X.is_cuda)
    # JAX's arrays have the interface in their class, but on the CPU it raises AttributeError.
    return hasattr(type(X), "__cuda_array_interface__") and hasattr(X, "__cuda_array_interface__")


def _card_of(values: Any) -> int:
    """The number of the card that holds another library's array."""
    if hasattr(values, "__dlpack_device__"):
        return int(values.__dlpack_device__()[1])
    address = values.__cuda_array_interface__["data"][0]
    return int(get_cupy().cuda.runtime.pointerGetAttributes(address).device)


def _in_place(values: Any, name: str) -> Any:
    """A GPU's array as CuPy's, on the card where it lies. CuPy would copy it to the current one."""
    cupy, array = get_cupy(), values
    if not isinstance(values, cupy.ndarray):
        with cupy.cuda.Device(_card_of(values)):
            array = cupy.from_dlpack(values.detach()) if is_tensor(values) else cupy.asarray(values)
    if array.dtype.kind not in "fiub":
        raise ValueError(f"{name} holds {array.dtype} values, which are not real numbers.")
    return array


def _on_current_card(values: Any, name: str) -> Any:
    """Targets or weights, copied from the host or from another card if that is where they are."""
    if is_on_device(values):
        return get_cupy().asarray(_in_place(values, name))
    return get_cupy().asarray(as_values(values, name).astype(np.float64))


def _check_cells(values: Any, name: str, first_row: int = 0, low: float = -LARGEST) -> None:
    bad = ~((values >= np.float64(low)) & (values <= np.float64(LARGEST)))
    if bad.any():
        row, *column = np.unravel_index(int(bad.argmax()), bad.shape)
        value = float(values[row, *column])
        fault = "is negative." if -LARGEST <= value < 0 else describe(value)
        raise ValueError(f"{place(name, first_row + int(row), *map(int, column))} {fault}")


@dataclass(frozen=True)
class DeviceTable(WithoutDesign):
    """X as it lies, with targets and weights beside it."""

    X: Any
    y: Any
    weights: Any  # empty for none
    flat: bool = True
    basis: Basis | None = None
    labels = target_labels = None
    repeatable = True
    in_memory = None
    n_jobs = 1

    @classmethod
    def read(cls, X: Any, y: Any, weights: Any = None, *, allow_flat: bool = False) -> Self:
        """Check the shapes of the user's arguments. y and the weights may be on the host."""
        X = _in_place(X, "X")
        X = X[:, None] if allow_flat and X.ndim == 1 else X
        check_shape(X.shape, "X")
        with X.device:
            y = y if y is None else _on_current_card(y, "y")
            check_targets(y, len(X))
            if len(X) == 0:
                raise ValueError(NO_ROWS)
            given = (
                get_cupy().empty(0)
                if weights is None
                else _on_current_card(weights, "sample_weight")
            )
            if weights is not None and given.shape != (len(X),):
                raise ValueError(
                    f"sample_weight has the shape {given.shape}, but X has {len(X)} rows."
                )
            if given.size:
                _check_cells(given, "sample_weight", low=0.0)
            return cls(X, y.reshape(len(y), -1), given.astype(np.float64, copy=False), y.ndim == 1)

    @property
    def n_features(self) -> int:
        """The number of the user's columns."""
        return int(self.X.shape[1])

    @property
    def width(self) -> int:
        """The number of terms."""
        return self.n_features if self.basis is None else self.basis.width

    row_entries = row_work = width

    @property
    def n_targets(self) -> int:
        """The number of targets."""
        return int(self.y.shape[1])

    @property
    def n_rows(self) -> int:
        """The number of rows."""
        return len(self.X)

    @lazy
    def weight(self) -> float:
        """The sum of the weights."""
        with self.X.device:
            return float(self.weights.sum() if self.weights.size else self.n_rows)

    @property
    def is_narrow(self) -> bool:
        """Whether a kernel takes the moments in one read."""
        plain = self.basis is None and self.X.dtype.itemsize > 2
        return plain and self.width + self.n_targets < MOST_PRODUCT_COLUMNS

    @property
    def costs(self) -> Costs:
        """As measured on an H100. No sample beats the one read of a narrow table."""
        d = self.width
        products = 10 + 4 * d + d * d / 65
        return Costs(1 + d, products, np.inf if self.is_narrow else products, host=100)

    @property
    def row_weights(self) -> Floats:
        """The weight of each row, or an empty array if all are 1."""
        with self.X.device:
            return get_cupy().asnumpy(self.weights)

    @property
    def resident(self) -> Self:
        """The table itself."""
        return self

    def reduce(self, statistic: Callable[[Chunk], T]) -> T:
        """The statistic of this one chunk."""
        return statistic(self)

    def map(self, transform: Callable[[Chunk], Chunk]) -> Chunk:
        """The one chunk, transformed."""
        return transform(self)

    def copy_terms(self) -> Table:
        """A copy in the host's memory, with the terms as its columns."""
        with self.X.device:
            terms, y = map(get_cupy().asnumpy, (self._terms(self.X), self.y))
            return Table.read(terms, y, self.row_weights if self.weights.size else None)

    collect = copy_terms

    def with_weights(self, weights: Floats) -> Self:
        """The same rows with other weights."""
        with self.X.device:
            return replace(self, weights=get_cupy().asarray(weights))

    def for_target(self, target: int) -> Self:
        """The same rows with only one of the targets."""
        return replace(self, y=self.y[:, target : target + 1])

    def in_basis(self, basis: Basis | None) -> Self:
        """The same rows, with polynomial terms in this basis."""
        return self if basis is self.basis else replace(self, basis=basis)

    def expanded(self, basis: Basis | None) -> Self:
        """The same rows, in a basis of this kind that suits them."""
        if basis is not None and basis.movable:
            basis = self.moments(diagonal=True).standardizing(basis)
        return self.in_basis(basis)

    def without_targets(self) -> Self:
        """The same rows with y = 0."""
        with self.X.device:
            return replace(self, y=self.y[:, :1] * 0)

    def spread(self, count: int, run: int = 1) -> Self:
        """About ``count`` rows at even steps, as a view."""
        step = max(0, self.n_rows // count - 1) | 1  # odd, so as not to keep time with the data
        some = replace(self, X=self.X[::step], y=self.y[::step], weights=self.weights[::step])
        return some if some.weight else self

    def rough_moments(self) -> None:
        """None: products on the card are always float64."""

    def sparse_pattern(self) -> None:
        """None: the rows are dense."""

    def _terms(self, X: Any) -> Any:
        if self.basis is None:
            return X
        cupy = get_cupy()
        return self.basis.expand(
            (X - cupy.asarray(self.basis.shift)) * cupy.asarray(self.basis.scale), cupy
        )

    def _ranges(self) -> Iterator[slice]:
        size = max(1, _BLOCK_VALUES // (self.width + self.n_targets + 1))
        return (slice(start, start + size) for start in range(0, self.n_rows, size))

    def check_values(self) -> None:
        """Raise for the first unusable value in X or y."""
        with self.X.device:
            for rows in self._ranges():
                _check_cells(self.X[rows], "X", rows.start)
            _check_cells(self.y[:, 0] if self.flat else self.y, "y")

    @lazy
    def _whole(self) -> Gradient:
        return Gradient(self.X, self.y, self.weights)

    def _launchers(self) -> Iterator[Gradient]:
        if self.basis is None and self.X.dtype.itemsize > 2:
            yield self._whole
            return
        for rows in self._ranges():
            yield Gradient(self._terms(self.X[rows]), self.y[rows], self.weights[rows])

    def gradient(
        self, center: Floats, thetas: Floats, losses: list[LossShape], slopes: bool = True
    ) -> Floats:
        """For each theta, the summed gradient and then the kernel's ``SUMS``."""
        sums = np.zeros((len(thetas), self.width + SUMS))
        with self.X.device:
            for launch in self._launchers():
                for k, (theta, loss) in enumerate(zip(thetas, losses, strict=True)):
                    sums[k] += launch(k, center, theta, loss)
            if not np.isfinite(sums[:, : self.width + SUM_UZ + 1]).all():
                self.check_values()
        return sums

    def residuals(self, center: Floats, thetas: Floats) -> Floats:
        """Prediction less target for each row, with a column for each target, on the host."""
        with self.X.device:
            parts = [self._fitted(rows, center, thetas) - self.y[rows] for rows in self._ranges()]
            return np.concatenate([get_cupy().asnumpy(part) for part in parts])

    def moments(self, *, diagonal: bool = False) -> Moments:
        """Means, and the covariance matrix or only its diagonal, of the terms and targets."""
        found = self._moments(diagonal, None)
        found.find_steady(lambda: precision_of(self.X.dtype), self._term_ranges)
        return found

    def term_moments(self, terms: Indices) -> Moments:
        """The moments of only these terms, and of the targets."""
        return self._moments(False, terms)

    def _moments(self, diagonal: bool, terms: Indices | None) -> Moments:
        with self.X.device:
            first = int((self.weights > 0).argmax()) if self.weights.size else 0
            origin = get_cupy().asnumpy(self._columns(slice(first, first + 1), terms))[0]
            origin = np.append(origin, get_cupy().asnumpy(self.y[first])).astype(np.float64)
            return surveyed(
                lambda at: self._sum_products(at, diagonal, terms), origin, self.check_values
            )

    def _term_ranges(self, terms: Indices) -> Floats:
        """The largest less the smallest value of these terms, among rows that carry weight."""
        extremes = []
        with self.X.device:
            for rows in self._ranges():
                values = self._columns(rows, terms)
                values = values[self.weights[rows] > 0] if self.weights.size else values
                extremes += [values.min(axis=0), values.max(axis=0)] if len(values) else []
            return np.ptp([get_cupy().asnumpy(row).astype(np.float64) for row in extremes], axis=0)

    def target_moments(self) -> Moments:
        """Diagonal moments that cover the targets, without reading X."""
        return replace(self, X=self.y[:, :1], basis=None).moments(diagonal=True)

    def _columns(self, rows: slice, terms: Indices | None) -> Any:
        every = self._terms(self.X[rows])
        return every if terms is None else every[:, get_cupy().asarray(terms)]

    def _sum_products(
        self, origin: Floats, diagonal: bool, terms: Indices | None
    ) -> tuple[Moments, bool]:
        if self.is_narrow and not diagonal and terms is None:
            sums = sum_products(self.X, self.y, self.weights, origin)
            return Moments.from_sums(sums, False, origin, self.width, self.n_rows, None)
        cupy, d, total = get_cupy(), len(origin) - self.n_targets, 0.0
        start = cupy.asarray(origin)
        for rows in self._ranges():
            y, weights = self.y[rows], self.weights[rows]
            Z, rest = (
                self._columns(rows, terms) - start[:d],
                cupy.ones((self.n_targets + 1, len(y))),
            )
            rest[:-1] = (y - start[d:]).T
            if weights.size:
                Z *= cupy.sqrt(weights)[:, None]
                rest *= cupy.sqrt(weights)
            if diagonal:
                parts = (
                    [rest[-1] @ Z, rest @ rest[-1]],
                    [cupy.ones(len(Z)) @ (Z * Z), (rest * rest) @ cupy.ones(len(Z))],
                )
                total += cupy.stack([cupy.concatenate(part) for part in parts])
            else:
                across = cupy.stack([row @ Z for row in rest])
                total += cupy.vstack(
                    [cupy.hstack([Z.T @ Z, across.T]), cupy.hstack([across, rest @ rest.T])]
                )
        sums = np.ascontiguousarray(cupy.asnumpy(total))
        return Moments.from_sums(
            sums, diagonal, origin, d, self.n_rows, self.basis if terms is None else None
        )

    def _fitted(self, rows: slice, center: Floats, thetas: Floats) -> Any:
        cupy, terms = get_cupy(), self._terms(self.X[rows])
        centered = terms - cupy.asarray(center)
        return centered @ cupy.asarray(thetas[:, :-1].T) + cupy.asarray(thetas[:, -1])


def predict(X: Any, basis: Basis | None, center: Floats, thetas: Floats) -> Any:
    """Predictions on the GPU, in the kind of array that X is, with a column for each theta."""
    array, cupy = _in_place(X, "X"), get_cupy()
    check_shape(array.shape, "X")
    with array.device:
        fitted = cupy.empty((len(array), len(thetas)))
        table = DeviceTable(array, fitted[:, :0], fitted[:0, 0], False, basis)
        for rows in table._ranges():
            fitted[rows] = table._fitted(rows, center, thetas)
        if not cupy.isfinite(fitted).all():
            table.check_values()
        return sys.modules["torch"].from_dlpack(fitted) if is_tensor(X) else fitted
