"""The Hessian on a few directions, measured on the rows.

A covariance matrix loses whatever the columns differ by beyond their fifth digit or so. Along a
direction v in which they nearly cancel, A v computed row by row still has those digits. So such
directions are made H-orthogonal by block Gram-Schmidt with reorthogonalisation, a pass a round.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from fastgd.kernels.machine.arrays import Floats, Indices
from fastgd.lazy import lazy
from fastgd.solvers.optimum.preconditioners.base import NULL_SIZE, Preconditioner
from fastgd.solvers.optimum.preconditioners.factor import Factor
from fastgd.solvers.optimum.preconditioners.hessian import Hessian

# A round gains from one to five digits, by how well the directions before it are known. With
# fewer than two a round, the sixteen of float64 are used up before the proof has any.
_MAX_ROUNDS = 8
_ENTRY_ERROR = 1e-11  # the least relative error that a sum over the rows is taken to have


class Subspace(NamedTuple):
    """Each array has a row for each direction."""

    basis: Floats  # U, with U H U' = I
    images: Floats  # U H
    null: Floats  # directions along which the rows are zero but for rounding
    error: float  # as ``Preconditioner.error``; infinite if some directions stayed unresolved
    is_assumed: bool = False

    @classmethod
    def assumed_null(cls, directions: Floats) -> "Subspace":
        """For directions that cannot be measured, because the rows are gone."""
        return cls(directions[:0], directions[:0], directions, 0.0, is_assumed=True)

    def solve(self, gradient: Floats) -> Floats:
        """The Newton step within the subspace, without its minus sign."""
        return (gradient @ self.basis.T) @ self.basis


def orthogonalize(
    hessian: Hessian,
    directions: Floats,
    magnitudes: Floats,
    curvature: float,
    base: Preconditioner | None = None,
) -> Subspace:
    """The span of the directions, H-orthogonal to the space on which ``base`` is exact.

    ``magnitudes`` are the sizes of the terms' values, and ``curvature`` is the rows' mean weight.
    """
    root = math.sqrt(curvature)
    rounding = NULL_SIZE * root * magnitudes
    coordinates = hessian.coordinates
    found = Subspace(directions[:0], directions[:0], directions[:0], 0.0)
    for _ in range(_MAX_ROUNDS):
        images, squares = hessian.times(directions)
        gram = directions @ images.T
        gram[np.diag_indices_from(gram)] = squares
        cancelled = root * (np.abs(directions) @ coordinates.sizes)

        # 1. Remove the part that lies in the space covered so far.
        covered = found.solve(images) + (0.0 if base is None else base.solve(images))
        gram -= covered @ images.T
        directions = directions - covered
        if base is None:
            images = images - (images @ found.basis.T) @ found.images
        projection_error = max(found.error, 0.0 if base is None else base.error)
        uncertain = projection_error * np.abs(squares - gram.diagonal()) + _ENTRY_ERROR * squares

        # 2. Set aside the directions of which only rounding is left.
        is_null = gram.diagonal() + uncertain <= (np.abs(directions) @ rounding) ** 2
        found = found._replace(null=np.vstack([found.null, directions[is_null]]))
        rest = np.flatnonzero(~is_null)
        if not rest.size:
            return found
        directions, images, gram = directions[rest], images[rest], gram[np.ix_(rest, rest)]
        gram = 0.5 * (gram + gram.T)

        # 3. Keep those that this round can tell apart, and try the others' remainders again.
        # An entry of the Gram matrix is off by the images' rounding, times the sizes that cancel.
        rounded = coordinates.summation_error * cancelled[rest] * np.sqrt(squares[rest])
        errors = uncertain[rest] + rounded
        factor = Factor(gram, errors / _ENTRY_ERROR, _ENTRY_ERROR)
        found = found._replace(
            basis=np.vstack([found.basis, factor.whitened(directions)]),
            images=np.vstack([found.images, factor.whitened(images)]),
            error=found.error + factor.error,
        )
        if not factor.dropped.size:
            return found
        directions = factor.dependences(gram) @ directions
    return found._replace(error=math.inf)


class Completed(Preconditioner):
    """A ``base`` that is exact on part of the space, and a subspace that covers the rest."""

    def __init__(self, base: Preconditioner, subspace: Subspace) -> None:
        super().__init__(base.hessian, base.moments)
        self.base = base
        self.subspace = subspace

    @property
    def error(self) -> float:
        """That of both parts."""
        return self.base.error + self.subspace.error

    @property
    def is_assumed(self) -> bool:
        """Whether the null directions could not be checked against the rows."""
        return self.subspace.is_assumed or self.base.is_assumed

    @property
    def null(self) -> Floats:
        """Rows v with H v = 0."""
        return self.subspace.null

    @property
    def collinear(self) -> Indices:
        """Those of both parts."""
        return np.union1d(super().collinear, self.base.collinear)

    @property
    def is_singular(self) -> bool:
        """Whether there are directions that ``solve`` leaves out."""
        return True

    def is_consistent(self, gradient: Floats, errors: Floats) -> bool:
        """Whether both parts are."""
        return super().is_consistent(gradient, errors) and self.base.is_consistent(gradient, errors)

    @lazy
    def _null_fit(self) -> Floats:
        """The matrix F for which step @ F are the least-squares weights of the null directions."""
        units = self.hessian.coordinates.norm_weights
        orthonormal, triangle = np.linalg.qr((self.null * units).T)
        return solve_triangular(triangle, orthonormal.T * units, check_finite=False).T

    def solve_below(self, gradient: Floats) -> Floats:
        """Any solution of H x = gradient."""
        return self.base.solve(gradient) + self.subspace.solve(gradient)

    def solve(self, gradient: Floats) -> Floats:
        """The solution that is shortest by ``Coordinates.norm_weights``."""
        step = self.solve_below(gradient)
        return step - (step @ self._null_fit) @ self.null if len(self.null) else step


def complete(base: Preconditioner, directions: Floats, magnitudes: Floats) -> Completed:
    """Extend ``base`` by the directions that it lacks, given the size of each term's values."""
    return Completed(
        base, orthogonalize(base.hessian, directions, magnitudes, base.curvature, base)
    )
