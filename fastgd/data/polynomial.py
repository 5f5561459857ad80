"""Polynomial terms, in the order of scikit-learn's ``PolynomialFeatures``.

Plain powers of a column far from zero are nearly collinear, so fits use powers of
z = (x - shift) * scale. Those span the same polynomials, and a Taylor expansion converts.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np

from fastgd.kernels.layouts import Terms
from fastgd.kernels.machine.arrays import Floats, Indices
from fastgd.lazy import lazy

MAX_TERMS = 1_000_000
MAX_DEGREE = 50


def count_terms(n_features: int, degree: int, interaction_only: bool) -> int:
    """The number of terms, without the constant. Refuses more than ``MAX_TERMS``."""
    if interaction_only:
        count = sum(math.comb(n_features, k) for k in range(1, degree + 1))
    else:
        count = math.comb(n_features + degree, degree) - 1
    if degree > 1 and count > MAX_TERMS:
        raise ValueError(
            f"degree={degree} on {n_features:,} columns makes {count:,} terms, and the limit is "
            f"{MAX_TERMS:,}. Lower degree, or use fewer columns."
        )
    return count


class _Tree:
    """Monomials as a tree: each is its parent times one more column. Node 0 is the constant."""

    def __init__(self, n_features: int, degree: int, interaction_only: bool) -> None:
        parents, factors = [np.zeros(1, np.int64)], [np.zeros(1, np.int64)]
        children, self.levels = [], [slice(0, 1)]
        for level in range(degree):
            last = self.levels[-1]
            lowest = factors[-1] + (interaction_only and level > 0)
            counts = n_features - lowest
            children.append(last.stop + np.cumsum(counts) - counts - lowest)
            self.levels.append(slice(last.stop, last.stop + int(counts.sum())))
            parents.append(np.repeat(np.arange(last.start, last.stop), counts))
            nodes = np.arange(last.stop, self.levels[-1].stop)
            factors.append(nodes - np.repeat(children[-1], counts))
        self.parent, self.factor = np.concatenate(parents), np.concatenate(factors)
        self.child = np.concatenate(children)  # node times column f is node child[node] + f

    def at(self, points: Any, arrays: Any = np) -> Any:
        """Every monomial's value at a point, or at each of a stack of them."""
        values = arrays.ones((*points.shape[:-1], len(self.parent)))
        for level in self.levels[1:]:
            values[..., level] = values[..., self.parent[level]] * points[..., self.factor[level]]
        return values

    def error_at(self, point: Floats, errors: Floats) -> Floats:
        """The first-order change in each monomial when the point's entries move by ``errors``."""
        values = self.at(point)
        moves = np.zeros(len(values))
        for level in self.levels[1:]:
            parent, factor = self.parent[level], self.factor[level]
            moves[level] = moves[parent] * point[factor] + values[parent] * errors[factor]
        return moves

    @lazy
    def divisions(self) -> tuple[Indices, Indices, Indices]:
        """Each monomial divided by each of its factors: the monomial, the quotient, the column.

        A square appears twice, so these are the entries of the partial derivatives.
        """
        found = []
        quotients = columns = np.empty((1, 0), np.int64)  # a row for each node of the last level
        for last, level in itertools.pairwise(self.levels):
            parent, factor = self.parent[level], self.factor[level]
            inherited = self.child[quotients[parent - last.start]] + factor[:, None]
            quotients = np.column_stack([inherited, parent])
            columns = np.column_stack([columns[parent - last.start], factor])
            nodes = np.repeat(np.arange(level.start, level.stop), quotients.shape[1])
            found.append((nodes, quotients.ravel(), columns.ravel()))
        node, quotient, column = (np.concatenate(part) for part in zip(*found, strict=True))
        return node, quotient, column


_tree = functools.lru_cache(maxsize=4)(_Tree)


@dataclass(frozen=True, eq=False)
class Basis:
    """The monomials of z = (x - shift) * scale, up to a degree.

    A basis that is not ``movable`` keeps z = x: penalties and ``fit_intercept=False`` are
    statements about the coefficients of the plain powers. The monomials are followed by
    ``n_extra`` terms that no basis changes: gap terms and levels.
    """

    degree: int
    interaction_only: bool
    movable: bool
    shift: Floats
    scale: Floats
    n_extra: int = 0

    @classmethod
    def plain(cls, n_features: int, degree: int, interaction_only: bool, movable: bool) -> Self:
        """The powers of x itself."""
        count_terms(n_features, degree, interaction_only)
        return cls(degree, interaction_only, movable, np.zeros(n_features), np.ones(n_features))

    def of_x(self) -> Self:
        """The same terms of x itself, in a basis that cannot move."""
        d = self.n_features
        return replace(self, movable=False, shift=np.zeros(d), scale=np.ones(d))

    def __eq__(self, other: object) -> bool:
        if self is other or not isinstance(other, Basis):
            return self is other
        names = (field.name for field in fields(self))
        return all(np.array_equal(getattr(self, name), getattr(other, name)) for name in names)

    @property
    def n_features(self) -> int:
        """The number of the user's numeric columns."""
        return len(self.shift)

    @property
    def n_monomials(self) -> int:
        """The number of polynomial terms."""
        return len(self._tree.parent) - 1

    @property
    def width(self) -> int:
        """The number of terms."""
        return self.n_monomials + self.n_extra

    def _padded(self, values: Floats, extra: float) -> Floats:
        """Values for the monomials, along the last axis, and then one for each extra term."""
        if not self.n_extra:
            return values
        return np.append(values, np.full((*values.shape[:-1], self.n_extra), extra), axis=-1)

    @property
    def is_plain(self) -> bool:
        """Whether z is x."""
        return not self.shift.any() and bool((self.scale == 1.0).all())

    @property
    def _tree(self) -> _Tree:
        return _tree(self.n_features, self.degree, self.interaction_only)

    def terms(self) -> Terms:
        """The recipe for kernels."""
        shift, scale = np.array(self.shift), np.array(self.scale)
        return Terms(shift, scale, self._tree.parent[1:] - 1, self._tree.factor[1:])

    def expand(self, z: Any, arrays: Any, extra: float = 0.0) -> Any:
        """The terms of rows of z, made with an array library other than the kernels."""
        return self._padded(self._tree.at(z, arrays)[:, 1:], extra)

    def term_errors(self, z: Floats, errors: Floats) -> Floats:
        """How far each term can move at z, which is not negative, when z moves by ``errors``."""
        return self._padded(self._tree.error_at(z, errors)[1:], 0.0)

    def around(self, mean: Floats, deviation: Floats) -> Self:
        """The basis that standardises columns with this mean and standard deviation."""
        if not self.movable:
            return self
        return replace(self, shift=mean, scale=1.0 / np.where(deviation > 0, deviation, 1.0))

    def covering(self, mean: Floats, deviation: Floats) -> Self:
        """The same basis while it still suits such columns, and otherwise one that does."""
        spread = np.where(deviation > 0, deviation * self.scale, 1.0)
        near = np.abs(mean - self.shift) * self.scale < 0.5
        return (
            self if np.all(near & (spread > 0.5) & (spread < 2)) else self.around(mean, deviation)
        )

    def _substitution(self, other: "Basis | None") -> tuple[Floats, Floats]:
        """The slope and offset that give this z from the other's, or from x itself."""
        shift, scale = (0.0, 1.0) if other is None else (other.shift, other.scale)
        return self.scale / scale, (shift - self.shift) * self.scale

    def in_terms_of(self, other: "Basis") -> Any:
        """The sparse matrix that makes (1, these terms) from (1, the other's terms)."""
        from scipy import sparse

        slope, offset = self._substitution(other)
        node, quotient, column = self._tree.divisions
        identity = sparse.eye_array(self.width + 1, format="csr")
        derivative = sparse.csr_array((offset[column], (node, quotient)), identity.shape)
        shifted = identity
        for order in range(self.degree, 0, -1):  # the series of ``convert``, as a matrix
            shifted = identity + derivative @ shifted / order
        return shifted @ sparse.diags_array(self._padded(self._tree.at(slope), 1.0))

    def convert(self, thetas: Floats, to: "Basis | None" = None) -> Floats:
        """Rewrite rows of coefficients, intercept last, for another basis or for plain powers.

        With D = offset . grad, Taylor's series is p(z + offset) = sum of D^k p(z) / k!.
        """
        if to is None and not self.movable:
            return thetas
        slope, offset = self._substitution(to)
        node, quotient, column = self._tree.divisions
        offsets = offset[column]
        rows = np.roll(thetas, 1, axis=1)  # the tree has the constant first
        for row in rows:
            shifted = row
            for order in range(self.degree, 0, -1):
                shifted = row + np.bincount(quotient, offsets * shifted[node], len(row)) / order
            row[:] = shifted
        return np.roll(rows * self._padded(self._tree.at(slope), 1.0), -1, axis=1)


def term_names(columns: Sequence[str], basis: Basis | None) -> list[str]:
    """Names such as ``a``, ``a b`` and ``a^2``."""
    degree, interaction_only = (basis.degree, basis.interaction_only) if basis else (1, False)
    choose = itertools.combinations if interaction_only else itertools.combinations_with_replacement
    names = list(columns)
    for size in range(2, degree + 1):
        for term in choose(range(len(columns)), size):
            powers = ((columns[j], len(list(same))) for j, same in itertools.groupby(term))
            names.append(" ".join(name if k == 1 else f"{name}^{k}" for name, k in powers))
    return names
