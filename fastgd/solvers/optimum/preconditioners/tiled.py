"""Cholesky's factorisation by tiles, with the same bits for any number of threads."""

from scipy.linalg import get_blas_funcs, lapack

from fastgd.kernels.machine.arrays import Array
from fastgd.kernels.machine.threads import in_parallel

_TILED = 1024  # columns, below which one call of LAPACK is as quick
_TILE = 128  # columns; the triangular solves, which hold the GIL, take a share of _TILE / n
_TILE_ROWS = 384


def cholesky(matrix: Array, n_jobs: int | None) -> bool:
    """Overwrite the lower triangle of a Fortran matrix with L. Return whether it was definite."""
    size = len(matrix)
    potrf = lapack.dpotrf if matrix.itemsize == 8 else lapack.spotrf
    if size < _TILED:
        return not potrf(matrix, lower=1, clean=0, overwrite_a=1)[1]
    trsm = get_blas_funcs("trsm", [matrix])

    def remainder(rows: slice, columns: slice) -> Array:
        """A tile, less the part that the finished columns of L account for."""
        done = slice(columns.start)
        return matrix[rows, columns] - (matrix[columns, done] @ matrix[rows, done].T).T

    for first in range(0, size, _TILE):
        columns = slice(first, first + _TILE)
        corner, failed = potrf(remainder(columns, columns), lower=1, overwrite_a=1)
        if failed:
            return False
        matrix[columns, columns] = corner
        tops = range(columns.stop, size, _TILE_ROWS)

        def task(part: int, columns: slice = columns, corner: Array = corner) -> None:
            top = columns.stop + part * _TILE_ROWS
            rows = slice(top, top + _TILE_ROWS)
            tile = remainder(rows, columns)
            matrix[rows, columns] = trsm(1, corner, tile, side=1, lower=1, trans_a=1, overwrite_b=1)

        in_parallel(task, len(tops), n_jobs)
    return True
