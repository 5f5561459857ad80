"""Independent optima for ill-conditioned problems. Nothing here uses fastgd.

Gram-Schmidt in extended precision turns the terms into a well-conditioned basis of the same span.
QR, HiGHS or Clarabel then solves the problem in that basis.
"""

from typing import NamedTuple

import clarabel
import numpy as np
from scipy import optimize, sparse

from tests.oracles import dual_pieces, has_kink, losses

LONG = np.longdouble


class Case(NamedTuple):
    terms: np.ndarray  # in extended precision
    y: np.ndarray
    shares: np.ndarray  # the weights over their sum
    loss: str
    epsilon: float
    quantile: float
    l1: float
    l2: float
    intercept: bool

    def value(self, residuals, w):
        loss = self.shares @ losses(residuals, self.loss, self.epsilon, self.quantile)
        return loss + self.l1 * np.abs(w).sum() + self.l2 * (w @ w) / 2


def well_conditioned(case, noise):
    """A and M for which the predictions are A phi, and the coefficients M phi."""
    m, d = case.terms.shape
    root = np.sqrt(case.shares.astype(LONG))[:, None]
    centered = case.terms - case.intercept * case.terms[case.shares.argmax()]
    columns = np.c_[np.ones((m, int(case.intercept)), LONG), centered]
    coefficients = np.eye(d, columns.shape[1], int(case.intercept), LONG)
    sizes = np.sqrt(((root * case.terms) ** 2).sum(axis=0))
    # The penalty takes part, so that it is well conditioned too.
    pull = np.sqrt(case.l2) + case.l1 / noise
    rows = np.r_[root * columns, pull * coefficients]
    combinations, basis = np.zeros((0, len(rows.T)), LONG), np.zeros((0, len(rows)), LONG)
    for combination in np.eye(len(rows.T), dtype=LONG):
        for _ in range(3):
            column = rows @ combination
            shares = basis @ column
            combination = combination - shares @ combinations
        column -= shares @ basis
        length = np.sqrt(column @ column)
        cancelled = np.abs(coefficients @ combination) @ sizes
        if 1e-15 * cancelled < length < 1.5e-14 * cancelled:
            return None  # on the line between collinear and not, where both answers are right
        if length > 4e-15 * cancelled:
            combinations = np.r_[combinations, [combination / length]]
            basis = np.r_[basis, [column / length]]
    return (columns @ combinations.T).astype(float), coefficients @ combinations.T


def by_qr(case, A, M, y):
    root = np.sqrt(case.shares)
    rows = np.r_[root[:, None] * A, np.sqrt(case.l2) * M]
    return np.linalg.lstsq(rows, np.r_[root * y, np.zeros(len(M))])[0]


def pieces(case, A, M, y):
    """The dual: minimise c . u + softness . u ** 2 / 2 over a box, subject to B' u = 0."""
    w, sides = case.shares * len(y), dual_pieces(case.loss, case.epsilon, case.quantile)
    ones, zeros = np.ones(len(y)), np.zeros(len(M))
    found = [
        (w[:, None] * A, low * ones, high * ones, w * (y + shift), w * softness)
        for low, high, shift, softness in sides
    ]
    if case.l1:
        found.append((len(y) * case.l1 * M, zeros - 1, zeros + 1, zeros, zeros))
    if case.l2:
        found.append(
            (np.sqrt(len(y) * case.l2) * M, zeros - np.inf, zeros + np.inf, zeros, zeros + 1)
        )
    return [np.concatenate(part) for part in zip(*found, strict=True)]


def by_highs(case, A, M, y):
    B, low, high, costs, _ = pieces(case, A, M, y)
    options = {"primal_feasibility_tolerance": 1e-9, "dual_feasibility_tolerance": 1e-9}
    found = optimize.linprog(
        costs, A_eq=B.T, b_eq=np.zeros(B.shape[1]), bounds=np.c_[low, high], options=options
    )
    return found.eqlin.marginals if found.success else None


def by_clarabel(case, A, M, y):
    B, low, high, costs, softness = pieces(case, A, M, y)
    eye, limits = sparse.eye_array(len(B), format="csr"), np.r_[high, -low]
    finite = np.isfinite(limits)
    rows = sparse.vstack([sparse.csr_array(B.T), sparse.vstack([eye, -eye]).tocsr()[finite]])
    cones = [clarabel.ZeroConeT(B.shape[1]), clarabel.NonnegativeConeT(int(finite.sum()))]
    settings = clarabel.DefaultSettings()
    settings.verbose = False
    settings.tol_gap_abs = settings.tol_gap_rel = settings.tol_feas = 1e-13
    matrices = sparse.csc_matrix(sparse.diags_array(softness)), costs, sparse.csc_matrix(rows)
    limits = np.r_[np.zeros(B.shape[1]), limits[finite]]
    found = clarabel.DefaultSolver(*matrices, limits, cones, settings).solve()
    return -np.array(found.z[: B.shape[1]]) if "Solved" in str(found.status) else None


def optimum(case, noise):
    """The residuals, objective and coefficients at the minimum, or None, for noise of this size."""
    counted = case.shares > 0
    case = case._replace(terms=case.terms[counted], y=case.y[counted], shares=case.shares[counted])
    # Solve in units of the noise, about the median.
    y = (case.y - case.intercept * np.median(case.y)) / noise
    is_linear = has_kink(case.loss)
    scaled = case._replace(
        epsilon=(case.epsilon or 0.0) / noise,
        l1=case.l1 if is_linear else case.l1 / noise,
        l2=case.l2 * noise if is_linear else case.l2,
    )
    if (basis := well_conditioned(scaled, 1.0)) is None:
        return None
    A, M = basis
    solver = by_clarabel
    if case.loss == "squared_error" and not case.l1:
        solver = by_qr
    elif is_linear and not case.l2:
        solver = by_highs
    phi = solver(scaled, A, M.astype(float), y) if A.size else np.zeros(0)
    if phi is None:
        return None
    residuals = np.zeros(len(counted))
    residuals[counted] = noise * (A @ phi - y)
    w = noise * (M @ phi)
    return residuals, case.value(residuals[counted], w), w
