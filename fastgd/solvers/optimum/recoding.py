"""Fits of wide one-hot CSR, which are solved on its factors and reported for its columns."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fastgd.data.design.one_hot import Recoded, recode
from fastgd.kernels.machine.arrays import Floats
from fastgd.solvers.model import Model
from fastgd.solvers.optimum import solver, strategy
from fastgd.solvers.optimum.problem import FitResult, Problem, Start


def _placed(recoded: Recoded, model: Model) -> Model:
    """A model of the columns, as one of the terms."""
    width = recoded.table.width
    center, thetas = np.zeros(width), np.zeros((len(model.thetas), width + 1))
    center[recoded.terms], thetas[:, np.append(recoded.terms, -1)] = model.center, model.thetas
    return Model(None, center, thetas)


def _for_columns(problem: Problem, recoded: Recoded, result: FitResult) -> FitResult:
    model, terms, design = result.model, recoded.terms, recoded.table.design
    assert design is not None
    objective = problem.objective
    is_shared = not (design.drop_first or objective.penalty)
    if is_shared and objective.fit_intercept:  # a row with none of a factor's columns gets its mean
        shares: list[Floats] = [model.center[span] for span in design.spans(None)]
        model = model.with_centered_levels(design.spans(None), shares, has_intercept=True)
    model = Model(None, model.center[terms], model.thetas[:, np.append(terms, -1)])
    constant = np.flatnonzero(np.isin(terms, result.constant))
    powers = model.powers()
    return replace(
        result, model=model, powers=powers, moments=None, constant=constant, collinear=None
    )


def solve(problem: Problem, start: Start | None, observe: solver.Observer) -> FitResult:
    """``solver.solve``, on the factors of one-hot columns that are too many for a matrix."""
    table, objective, recoded = problem.source.in_memory, problem.objective, None
    is_sparse = table is not None and table.sparse_pattern() is not None
    if table is not None and is_sparse and objective.penalty.is_smooth:
        is_wide = strategy.choose(table, objective, problem.tol).start == "diagonal"
        recoded = recode(table) if is_wide else None
    if recoded is None:
        return solver.solve(problem, start, observe)
    if start is not None:
        start = start._replace(model=_placed(recoded, start.model), moments=None)

    def observe_columns(value: float, so_far: Callable[[], FitResult]) -> bool:
        return observe(value, lambda: _for_columns(problem, recoded, so_far()))

    result = solver.solve(problem._replace(source=recoded.table), start, observe_columns)
    return _for_columns(problem, recoded, result)
