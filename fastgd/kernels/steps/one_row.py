"""The work before and after a step on a lone row, each in one call, since calls cost the most."""

from fastgd.kernels.machine.arrays import Floats
from fastgd.kernels.machine.jit import kernel
from fastgd.kernels.steps.online import (
    CENTER,
    COUNTS,
    ORIGIN,
    ROWS,
    GainRule,
    current_theta,
    find_jumps,
    follow,
)
from fastgd.kernels.steps.sketch import sketch_and_shrink


@kernel
def before_step(
    d: int,
    chunk: Floats,
    gain_rule: tuple[bool, bool, float, float],
    running: Floats,
    states: Floats,
    work: Floats,
) -> float:
    """``follow``; or -1, with nothing changed, if a scale jumps. ``work`` has two rows of d."""
    if find_jumps(d, chunk, running, states, work[0], work[1]):
        return -1.0
    return follow(d, chunk, GainRule(*gain_rule), running, states)


@kernel
def after_step(
    chunk: Floats,
    running: Floats,
    state: Floats,
    is_sparse: bool,
    has_intercept: bool,
    least_rows: float,
    sketched: Floats,
    sketch: Floats,
    zeros: Floats,
    out: Floats,
) -> None:
    """Write the model for uncentred rows to the start of ``out``, safeguarded if there is a sketch.

    ``sketched`` is the row [x, y, 1], whose x is taken from the chunk.
    """
    d, seen = zeros.size, running[COUNTS, ROWS]
    current_theta(d, state, is_sparse, running[CENTER], out[0])
    out[0, d] = out[0, d + 1]
    if sketch.size:
        for j in range(d):
            sketched[0, j] = chunk[ORIGIN, j]
        judged = out[: int(seen >= least_rows)]
        sketch_and_shrink(sketched, int(seen) - 1, sketch, has_intercept, zeros, judged)
