"""Limited-memory BFGS on top of a preconditioner, for smooth losses with a smooth penalty."""

from collections import deque
from collections.abc import Callable, Iterable

from fastgd.kernels.machine.arrays import Floats
from fastgd.lazy import lazy
from fastgd.solvers.optimum.methods.base import Method
from fastgd.solvers.optimum.methods.line_search import wolfe_search
from fastgd.solvers.optimum.point import Point
from fastgd.solvers.optimum.target import Evaluating

_MEMORY = 8  # steps; more gained nothing on the benchmarks
Pair = tuple[Floats, Floats]  # s, a step, and y, the change of the gradient over it


def two_loop(gradient: Floats, pairs: Iterable[Pair], solve: Callable[[Floats], Floats]) -> Floats:
    """The L-BFGS step (Nocedal and Wright, algorithm 7.4). ``solve`` is the initial inverse."""
    usable = [(s, y, sy) for s, y in pairs if (sy := s.dot(y)) > 0]
    step = -gradient
    shares = []
    for s, y, sy in reversed(usable):
        shares.append(s.dot(step) / sy)
        step -= shares[-1] * y
    step = solve(step)
    for s, y, sy in usable:
        step += (shares.pop() - y.dot(step) / sy) * s
    return step


class LBFGS(Method):
    """The initial inverse Hessian is ``scale * M^-1``, with ``scale`` fitted to the last step."""

    _step: Floats

    @lazy
    def pairs(self) -> deque[Pair]:
        """The latest steps, and the changes of the gradient over them."""
        return deque(maxlen=_MEMORY)

    def propose(self) -> float:
        """Choose the quasi-Newton step."""
        gradient = self.point.gradient
        self._step = two_loop(gradient, self.pairs, self._initial_solve)
        return max(0.0, -0.5 * float(gradient.dot(self._step)))

    @property
    def next_iterate(self) -> Floats:
        """The end of the proposed step."""
        return self.point.theta + self._step

    def _initial_solve(self, gradient: Floats) -> Floats:
        return self.scale * self.preconditioner.solve(gradient)

    def step(self) -> Evaluating[float]:
        """Search along the step."""
        reached, share = yield from wolfe_search(self.target, self.point, self._step)
        self.move_to(reached, share)
        return share

    def move_to(self, reached: Point, share: float) -> None:
        """Take up a new point, and learn the curvature on the way there."""
        s = reached.theta - self.point.theta
        y = reached.gradient - self.point.gradient
        self.point = reached
        curvature = float(s.dot(y))
        moved = y * (s != 0)  # an orthant-wise step holds some coefficients still
        predicted = float(moved.dot(self.preconditioner.solve(moved)))
        if curvature > 0 and predicted > 0:
            self.pairs.append((s, y))
            self.scale = curvature / predicted
        else:  # no row was curved along the step
            self.pairs.clear()
            self.scale *= 2 if share else 1
