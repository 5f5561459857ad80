"""Keeps the model that ``partial_fit`` reports from doing far worse than a constant.

On rows in a trend's order, steps fit the latest rows by coefficients that cancel only there.
The error on the earlier rows is estimated from a sketch of them. The descent is not changed.
"""

import numpy as np

from fastgd.data.memory.table import Table
from fastgd.kernels.machine.arrays import Floats
from fastgd.kernels.steps.online import COUNTS, ROWS
from fastgd.kernels.steps.sketch import SKETCH_ROWS, sketch_and_shrink
from fastgd.solvers.model import Model
from fastgd.solvers.stochastic.learner import SAMPLE_RUN, Learner
from fastgd.solvers.stochastic.settings import Settings

_MAX_WIDTH = 1024  # terms, whose sketch takes 0.5 MB
_SAMPLE_ROWS = 256  # that stand for a chunk
LEAST_ROWS = 16  # a constant fits fewer too well to be a standard


def is_safeguarded(settings: Settings) -> bool:
    """Whether squared errors over all the rows are the aim. Without the average, the latest are."""
    is_lipschitz = settings.objective.loss.shape(1.0).is_lipschitz
    return settings.guarded and settings.average is None and not is_lipschitz


def new_sketch(table: Table) -> Floats | None:
    """The sketch of no rows, or None for too many terms."""
    if table.width > _MAX_WIDTH:
        return None
    return np.zeros((SKETCH_ROWS, table.width + table.n_targets + 1))


def safeguarded(learner: Learner, settings: Settings, table: Table) -> Model:
    """Add the rows just learnt to the learner's sketch, and return the model to report."""
    model = learner.model(settings)
    if table.width > _MAX_WIDTH:  # as it may have become, with new levels
        learner.sketch = None
    if learner.sketch is None:
        return model
    some = table.in_basis(learner.basis).spread(_SAMPLE_ROWS, SAMPLE_RUN)
    y = some.y[some.rows] if some.rows.size else some.y
    rows = np.column_stack([some.dense_terms(), y, np.ones(len(y))])
    weights = some.row_weights if some.weights.size else np.ones(len(y))
    rows *= np.sqrt(weights * (table.weight / some.weight))[:, None]
    seen, thetas = int(learner.running[COUNTS, ROWS]), model.thetas.copy()
    judged = thetas if seen >= LEAST_ROWS and is_safeguarded(settings) else thetas[:0]
    options = settings.objective.fit_intercept, model.center, judged
    sketch_and_shrink(rows, seen - len(y), learner.sketch, *options)
    return model._replace(thetas=thetas)
