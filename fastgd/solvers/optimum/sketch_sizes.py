"""The sketches that a descent on many dense terms tries, from the smallest to the largest."""

import math
from typing import NamedTuple

from fastgd.data.source import Source
from fastgd.solvers.optimum import costs
from fastgd.solvers.optimum.spectrum import REDUCTION

_WORKING_BYTES = 800 * 10**6  # a larger short sketch is taken only if none of full rank fits
_FIRST_PASSES = 8  # what the first short sketch may cost: a fraction of the descent that follows
_SHORT_PASSES = 50  # what descent commonly takes with a short sketch
_SHORT_SHARE = 0.7  # of the terms or rows; nearer to square, a sketch is ill-conditioned itself
_SHORT_GAIN = 0.5  # of the cost with full rank, since a short sketch may be of no help at all
_LEAST_PASSES = 6  # with all the rows: for the variances, the start, the rounding and the proof


class Sketch(NamedTuple):
    """A number of rows, and what the sketch and a descent with it are expected to cost."""

    size: int
    passes: float


def _priced(source: Source, n_rows: int, size: int, descent: float) -> Sketch:
    build = costs.sketch_cost(source, n_rows, size) / costs.pass_cost(source, n_rows)
    return Sketch(size, build + descent)


def full_rank(source: Source, n_rows: int) -> Sketch:
    """The cheapest sketch that is good for any spectrum: a tall one, or the rows themselves."""
    choices = [_priced(source, n_rows, n_rows, _LEAST_PASSES)]
    size = 2 * source.width
    while size < n_rows:
        # Each step shrinks the gap by the sketch's squared relative error.
        shrink = source.width / size * (1 - size / n_rows)
        descent = _LEAST_PASSES + math.log(REDUCTION) / math.log(shrink)
        choices.append(_priced(source, n_rows, size, descent))
        size += size // 2
    return min(choices, key=lambda choice: choice.passes)


def growing(source: Source, n_rows: int) -> list[Sketch]:
    """Short sketches that double in size, and then one of full rank; as far as memory allows."""
    d, full = source.width, full_rank(source, n_rows)

    def fits(size: int) -> bool:
        n_bytes = costs.sketch_bytes(size, d)
        return n_bytes <= _WORKING_BYTES or costs.fits_in_memory(n_bytes)

    # The products of s rows cost s * s * d over the rate, and a pass costs n_rows * d.
    by_time = math.sqrt(_FIRST_PASSES * costs.FIXED_POINT_RATE * n_rows)
    by_memory = costs.largest_short_sketch(_WORKING_BYTES, d)
    longest = _SHORT_SHARE * min(n_rows, d)
    size = max(1, int(min(by_time, by_memory, longest)))
    has_full = fits(full.size)
    sketches: list[Sketch] = []
    while size <= longest and fits(size):
        short = _priced(source, n_rows, size, _SHORT_PASSES)
        is_frugal = costs.sketch_bytes(size, d) <= _WORKING_BYTES
        if has_full and not (is_frugal and short.passes < _SHORT_GAIN * full.passes):
            break
        sketches.append(short)
        size *= 2
    return sketches + [full] * has_full
