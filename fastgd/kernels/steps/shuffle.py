"""A keyed permutation of 0..n-1 that can be evaluated at any position.

It is a Feistel network on a grid that just covers n, walked again from the rare cells beyond n.
Unlike Fisher-Yates it needs no table, makes no random memory accesses and vectorises.
"""

import numpy as np

from fastgd.kernels.layouts import Dense
from fastgd.kernels.machine.arrays import Indices
from fastgd.kernels.machine.jit import inline, kernel
from fastgd.kernels.machine.memory import itemsize

_U = np.uint64
_GOLDEN, _ODD = _U(0x9E3779B97F4A7C15), _U(0xD6E8FEB86659FD93)


@inline
def _scramble(x: np.uint64) -> np.uint64:
    x *= _GOLDEN
    return (x ^ (x >> _U(32))) * _ODD


@inline
def _encrypt(x: np.uint64, key: np.uint64, bits: np.uint64, height: np.uint64) -> np.uint64:
    mask = (_U(1) << bits) - _U(1)
    high, low = x >> bits, x & mask
    for _ in range(3):
        key += _ODD
        high += ((_scramble(low + key) >> _U(32)) * height) >> _U(32)
        high = min(high, high - height)  # modulo the height, as the difference wraps round
        low ^= (_scramble(high - key) >> _U(32)) & mask
    return (high << bits) | low


@inline
def _permute(n: int, key: int, out: Indices) -> None:
    bits, secret = _U(3), _scramble(_scramble(_U(key)) ^ _GOLDEN)
    if n == out.size < 16:  # these would spend long walking the smallest grid, so: Fisher-Yates
        for k in range(n):
            other = ((_scramble(secret + _U(k) * _ODD) >> _U(32)) * _U(k + 1)) >> _U(32)
            out[k] = out[other]
            out[other] = k
        return
    while _U(4) << (bits + bits) <= _U(n):
        bits += _U(1)
    height = max(_U(4), (_U(n - 1) >> bits) + _U(1))
    for k in range(out.size):
        out[k] = _encrypt(_U(k), secret, bits, height)
    for k in range(out.size):
        while out[k] >= n:
            out[k] = _encrypt(_U(out[k]), secret, bits, height)


@kernel
def permute(n: int, key: int, out: Indices) -> None:
    """Fill row r of ``out`` with the start of the permutation with key ``key + r``."""
    for r in range(len(out)):
        _permute(n, key + r, out[r])


@kernel
def shuffle_windows(
    starts: Indices, stops: Indices, key: int, rows: Indices, out: Indices, first: int
) -> None:
    """For each row of ``starts`` and ``stops``, append the rows of those runs to ``out``, shuffled.

    Unless ``first`` is -1, ``rows`` keeps them unshuffled, and ``out`` gets ``first`` plus places
    in it. Otherwise ``rows`` needs room for only one window.
    """
    done = 0
    for window in range(len(starts)):
        count, listed = 0, rows[0 if first < 0 else done :]
        for run in range(starts.shape[1]):
            row, some = starts[window, run], listed[count:]
            for k in range(stops[window, run] - row):
                some[k] = row + k
            count += stops[window, run] - row
        part = out[done : done + count]
        _permute(count, key + window, part)
        for k in range(count):
            part[k] = listed[np.uintp(part[k])] if first < 0 else first + done + part[k]
        done += count


@kernel
def preload(X: Dense, starts: Indices, stops: Indices) -> float:
    """Read one value from each cache line of some runs of rows. The sum keeps the reads alive."""
    total, line = 0.0, 64 // itemsize(X.values)
    for run in range(starts.size):
        for place in range(starts[run] * X.stride, (stops[run] - 1) * X.stride + X.width, line):
            total += X.values[np.uintp(place)]
    return total
