"""CuPy arrays and PyTorch CUDA tensors, as a ``Source``. Only sums over rows reach the host."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from fastgd.data.cells import LARGEST, describe, place
from fastgd.data.gpu.launch import MOST_PRODUCT_COLUMNS, Gradient, get_cupy, sum_products
from fastgd.data.memory.containers import as_values, check_shape, check_targets
from fastgd.data.memory.features import NO_ROWS
from fastgd.data.moments import Moments, surveyed
from fastgd.data.polynomial import Basis
from fastgd.data.source import Bend, Costs, View
from fastgd.kernels.losses import Loss, curvature
from fastgd.kernels.machine.arrays import Floats
from fastgd.kernels.sums.gradient import SUM_UZ, SUMS
from fastgd.lazy import lazy

_BLOCK_VALUES = 2**26  # of the float64 copies that matrix products are given


def is_on_device(X: Any) -> bool:
    """Whether this is an array in a GPU's memory."""
    if hasattr(type(X), "is_cuda"):  # PyTorch's tensors have the interface on the CPU too
        return bool(X.is_cuda)
    return hasattr(type(X), "__cuda_array_interface__")


def _as_cupy(values: Any, name: str) -> Any:
    cupy = get_cupy()
    if not is_on_device(values):
        return cupy.asarray(as_values(values, name).astype(np.float64))
    array = cupy.from_dlpack(values.detach()) if hasattr(values, "detach") else cupy.asarray(values)
    if array.dtype.kind not in "fiub":
        raise ValueError(f"{name} holds {array.dtype} values, which are not real numbers.")
    return array


def _check_cells(values: Any, name: str, first_row: int = 0, low: float = -LARGEST) -> None:
    bad = ~((values >= np.float64(low)) & (values <= np.float64(LARGEST)))
    if bad.any():
        row, *column = np.unravel_index(int(bad.argmax()), bad.shape)
        value = float(values[row, *column])
        fault = "is negative." if -LARGEST <= value < 0 else describe(value)
        raise ValueError(f"{place(name, first_row + int(row), *map(int, column))} {fault}")


@dataclass(frozen=True)
class DeviceTable:
    """X as it lies, with targets and weights beside it."""

    X: Any
    y: Any
    weights: Any  # empty for none
    flat: bool = True
    basis: Basis | None = None
    labels = None
    repeatable = True

    @classmethod
    def read(cls, X: Any, y: Any, weights: Any = None, *, allow_flat: bool = False) -> Self:
        """Check the shapes of the user's arguments. y and the weights may be on the host."""
        X = _as_cupy(X, "X")
        X = X[:, None] if allow_flat and X.ndim == 1 else X
        check_shape(X.shape, "X")
        with X.device:
            y = y if y is None else _as_cupy(y, "y")
            check_targets(y, len(X))
            if len(X) == 0:
                raise ValueError(NO_ROWS)
            given = get_cupy().empty(0) if weights is None else _as_cupy(weights, "sample_weight")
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
        return replace(self, y=self.y * 0)

    def spread(self, count: int, run: int = 1) -> Self:
        """About ``count`` rows at even steps, as a view."""
        step = max(0, self.n_rows // count - 1) | 1  # odd, so as not to keep time with the data
        return replace(self, X=self.X[::step], y=self.y[::step], weights=self.weights[::step])

    def sample(self, n_rows: int, rough: bool) -> tuple[Moments, float]:
        """Moments of some rows, and their share of all the weight."""
        some = self.spread(n_rows)
        some = some if some.weight else self
        return some.moments(), some.weight / self.weight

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
        self, center: Floats, thetas: Floats, losses: list[Loss], slopes: bool = True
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

    def moments(
        self, *, diagonal: bool = False, bend: Bend | None = None, view: View | None = None
    ) -> Moments:
        """Means, and the covariance matrix or only its diagonal, of the terms and targets."""
        with self.X.device:
            first = int((self.weights > 0).argmax()) if self.weights.size else 0
            origin = get_cupy().asnumpy(self._columns(slice(first, first + 1), view))[0]
            origin = np.append(origin, get_cupy().asnumpy(self.y[first])).astype(np.float64)
            return surveyed(
                lambda at: self._sum_products(at, diagonal, bend, view), origin, self.check_values
            )

    def target_moments(self) -> Moments:
        """Diagonal moments that cover the targets, without reading X."""
        return replace(self, X=self.y[:, :1], basis=None).moments(diagonal=True)

    def _columns(self, rows: slice, view: View | None) -> Any:
        terms, cupy = self._terms(self.X[rows]), get_cupy()
        if view is None:
            return terms
        if view.columns is not None:
            return terms[:, cupy.asarray(view.columns)]
        return (terms - cupy.asarray(view.center)) @ cupy.asarray(view.combinations)

    def _sum_products(
        self, origin: Floats, diagonal: bool, bend: Bend | None, view: View | None
    ) -> tuple[Moments, bool]:
        if self.is_narrow and not diagonal and bend is None and view is None:
            sums = sum_products(self.X, self.y, self.weights, origin)
            return Moments.from_sums(sums, False, origin, self.width, self.n_rows, None)
        cupy, d, total = get_cupy(), len(origin) - self.n_targets, 0.0
        start = cupy.asarray(origin)
        for rows in self._ranges():
            y, weights = self.y[rows], self.weights[rows]
            Z, rest = self._columns(rows, view) - start[:d], cupy.ones((self.n_targets + 1, len(y)))
            rest[:-1] = (y - start[d:]).T
            if bend is not None:
                r = self._fitted(rows, bend.center, bend.theta[None])[:, 0] - y[:, bend.target]
                weights = curvature(r, bend.loss, bend.damping) * (weights if weights.size else 1.0)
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
            sums, diagonal, origin, d, self.n_rows, None if view else self.basis
        )

    def _fitted(self, rows: slice, center: Floats, thetas: Floats) -> Any:
        cupy, terms = get_cupy(), self._terms(self.X[rows])
        w, intercept = thetas[:, :-1], thetas[:, -1] - thetas[:, :-1] @ center
        return terms.astype(np.float64, copy=False) @ cupy.asarray(w.T) + cupy.asarray(intercept)


def predict(X: Any, basis: Basis | None, center: Floats, thetas: Floats) -> Any:
    """Predictions on the GPU, in the kind of array that X is, with a column for each theta."""
    array, cupy = _as_cupy(X, "X"), get_cupy()
    check_shape(array.shape, "X")
    with array.device:
        fitted = cupy.empty((len(array), len(thetas)))
        table = DeviceTable(array, fitted[:, :0], fitted[:0, 0], False, basis)
        for rows in table._ranges():
            fitted[rows] = table._fitted(rows, center, thetas)
        if not cupy.isfinite(fitted).all():
            table.check_values()
    return sys.modules["torch"].from_dlpack(fitted) if hasattr(X, "detach") else fitted
