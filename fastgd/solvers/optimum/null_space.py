"""Questions about the directions in which the terms are collinear."""

from dataclasses import replace

import numpy as np

from fastgd.data.moments import Moments
from fastgd.kernels.machine.arrays import Indices
from fastgd.solvers.optimum.coordinates import Coordinates
from fastgd.solvers.optimum.ladder import Ladder
from fastgd.solvers.optimum.preconditioners.elimination import factorize
from fastgd.solvers.optimum.preconditioners.hessian import Hessian


def collinear_terms(moments: Moments) -> Indices:
    """The terms that a covariance matrix shows to be combinations of each other and a constant."""
    coordinates = Coordinates(moments, True, moments.weight, moments.n_rows, is_sparse=False)
    hessian = Hessian(None, coordinates, moments.weight, can_read=False)  # type: ignore[arg-type]
    return factorize(hessian, moments).completed.collinear


def has_false_null(ladder: Ladder) -> bool:
    """Whether plain powers were taken as dependent, though the standardised powers are not.

    Powers of a column far from zero can differ by less than their own rounding.
    """
    hessian, inverse = ladder.hessian, ladder.exact_inverse
    moments = hessian.coordinates.moments
    if moments.basis is None or moments.basis.movable or not hessian.can_read:
        return False
    if inverse is None or not len(inverse.null) or not ladder.has_small_matrix:
        return False
    source = hessian.source.in_basis(moments.standardizing(replace(moments.basis, movable=True)))
    hessian.before_pass()
    standardized = source.moments()
    coordinates = replace(hessian.coordinates, moments=standardized, fit_intercept=True)
    other = replace(hessian, source=source, coordinates=coordinates, ridge=0.0)
    nullity = len(factorize(other, standardized).completed.null)
    return len(inverse.null) > nullity + int(np.count_nonzero(~coordinates.free))
