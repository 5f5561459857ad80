"""One mini-batch's gradient, shared between threads that stay inside compiled code.

A batch of a few thousand rows takes microseconds, far less than waking a thread. So assistants
spin on a board of counters and claim parts of each batch as the leader posts it. The leader waits
only for parts already claimed, and either side gives up on the other when it has to wait long, as
happens when the cores are busy. Parts are added in order, whoever computed them.
"""

from typing import NamedTuple

from fastgd.kernels.layouts import Data, Scratch, Span
from fastgd.kernels.machine.arrays import Floats, Indices
from fastgd.kernels.machine.jit import inline, kernel
from fastgd.kernels.machine.memory import atomic_add, atomic_claim, atomic_read
from fastgd.kernels.machine.simd import LANES, load, store, zeros
from fastgd.kernels.sums.gradient import SUMS, add_gradient

CLAIMED, POSTED, FINISHED, START, COUNT, EPOCH, DISMISSED = range(7)
BOARD_SIZE = 8


class Team(NamedTuple):
    """What the leader and its assistants share."""

    board: Indices
    center: Floats
    theta: Floats  # one row
    loss: Floats  # one row
    parts: Floats  # a gradient and its sums for each part of a batch
    patience: int  # looks at the board before giving up


@inline
def _work(data: Data, order: Indices, team: Team, part: int, scratch: Scratch) -> None:
    count, parts = team.board[COUNT], len(team.parts)
    first, last = count * part // parts, count * (part + 1) // parts
    span = Span(order, team.board[START] + first, last - first)
    all_terms, out = order[:0], team.parts[part : part + 1]
    add_gradient(data, span, team.center, team.theta, team.loss, True, all_terms, scratch, out)


@inline
def _claim(team: Team) -> int:
    """Take a posted part, or return -1."""
    while True:
        ticket = atomic_read(team.board, CLAIMED)
        if ticket >= atomic_read(team.board, POSTED):
            return -1
        if atomic_claim(team.board, CLAIMED, ticket):
            return int(ticket % len(team.parts))


@inline
def lead(data: Data, batch: Span, team: Team, scratch: Scratch) -> None:
    """Add a batch's gradient to ``team.parts[0]``. The other parts are left as zeros."""
    board, parts = team.board, len(team.parts)
    board[START], board[COUNT] = batch.start, batch.count
    part = 0
    if parts > 1:
        board[CLAIMED] += 1  # the same part each time keeps its sums in this core's cache
        posted = atomic_add(board, POSTED, parts) + parts
    while part >= 0:
        _work(data, batch.order, team, part, scratch)
        if parts == 1:
            return
        atomic_add(board, FINISHED, 1)
        part = _claim(team)
    looks = 0
    while atomic_read(board, FINISHED) < posted:
        looks += 1
    if looks > team.patience:
        atomic_add(board, DISMISSED, 1)
    for part in range(1, parts):
        for j in range(0, data.X.width + SUMS, LANES):
            store(team.parts[0], j, load(team.parts[0], j) + load(team.parts[part], j))
            store(team.parts[part], j, zeros(1, team.parts))


@kernel
def assist(data: Data, orders: Indices, team: Team, scratch: Scratch) -> None:
    """Work on posted parts until dismissed, or until none has come for a long while."""
    looks = 0
    while looks < 4 * team.patience and atomic_read(team.board, DISMISSED) == 0:
        part = _claim(team)
        looks += 1
        if part >= 0:
            _work(data, orders[team.board[EPOCH]], team, part, scratch)
            atomic_add(team.board, FINISHED, 1)
            looks = 0
