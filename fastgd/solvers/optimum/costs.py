"""What each preconditioner costs: time, in dense values read, and memory.

``python -m benchmarks.calibrate`` measures the rates on the machine at hand.
"""

import contextlib
import math
from pathlib import Path

import psutil

from fastgd.data.moments import MAX_MOMENT_WIDTH
from fastgd.data.source import Source, product_work

CALL = 2**19  # the Python around one pass
TERM_WORK = 100  # the arithmetic on vectors around one pass, for each term
ENTRY_WORK = 50  # scaling and copying a matrix, for each entry
FACTOR_RATE = 60  # factoring n columns costs n ** 3 over this
FIXED_POINT_RATE = 140  # the Gram matrix of n rows of k values in 16 bits costs n * n * k over this
SKETCH_PASSES = 4  # reading the rows into a sketch, and rounding that again
_COPIES = 8  # of an exact matrix at worst: weighted, scaled and pivoted, and with its null space
_NULL_PASSES = 2  # products with the Hessian, to measure one null direction on the rows


def pass_cost(source: Source, n_rows: int) -> float:
    """The cost of one gradient pass."""
    costs = source.costs
    return n_rows * costs.read * source.n_targets + costs.host * (TERM_WORK * source.width + CALL)


def factor_cost(size: int) -> float:
    """The cost of scaling and factoring a matrix of this size."""
    return size**3 / FACTOR_RATE + ENTRY_WORK * size * size + CALL


def matrix_cost(source: Source, n_rows: int) -> float:
    """The cost of the covariance matrix and its factorisation; infinite if they do not fit."""
    d, costs = source.width, source.costs
    if d > MAX_MOMENT_WIDTH and (source.has_factors or not fits_in_memory(8 * _COPIES * d * d)):
        return math.inf
    cost = n_rows * costs.products + costs.host * factor_cost(d)
    if d > max(n_rows, MAX_MOMENT_WIDTH):
        cost += _NULL_PASSES * (d - n_rows) * n_rows * costs.read
    return cost


def row_matrix_cost(n_rows: int, width: int) -> float:
    """The same for the products of the rows with each other, which are taken from a copy."""
    n_bytes = 8 * n_rows * (_COPIES * n_rows + width)
    if n_rows > MAX_MOMENT_WIDTH and not fits_in_memory(n_bytes):
        return math.inf
    return width * (SKETCH_PASSES * n_rows + product_work(n_rows, False)) + factor_cost(n_rows)


def sketch_cost(source: Source, n_rows: int, size: int) -> float:
    """The cost of a sketch of this many rows, and of factoring its smaller Gram matrix."""
    short, long = sorted([size, source.width])
    gram = short * short * long / FIXED_POINT_RATE
    factor = short**3 / FACTOR_RATE  # in place, with no scaled copy
    return SKETCH_PASSES * n_rows * source.costs.read + gram + factor + CALL


def largest_short_sketch(n_bytes: int, width: int) -> float:
    """The inverse of ``sketch_bytes``, for fewer rows than terms."""
    return (math.sqrt(width * width + 8 * n_bytes) - width) / 8


def sketch_bytes(size: int, width: int) -> int:
    """The memory for a sketch in 16 bits, its transpose if it is tall, and its Gram matrix."""
    return 2 * size * width * (1 + (size >= width)) + 8 * min(size, width) ** 2


def fits_in_memory(n_bytes: int) -> bool:
    """Whether this much more memory is to be had, from the machine and from any container."""
    memory = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # no control group, or a limit of "max"
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        memory = min(memory, limit - psutil.Process().memory_info().rss)
    return bool(n_bytes <= memory)
