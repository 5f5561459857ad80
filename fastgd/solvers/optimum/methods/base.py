"""What every method of descent offers."""

from abc import ABC, abstractmethod

from fastgd.kernels.machine.arrays import Floats
from fastgd.solvers.optimum.point import Point
from fastgd.solvers.optimum.preconditioners.base import Preconditioner
from fastgd.solvers.optimum.target import Evaluating, Target


class Method(ABC):
    """Descends from ``point`` on that point's loss. It knows nothing of when to stop.

    ``scale`` is how much longer its first step should be than the preconditioner makes it.
    """

    def __init__(
        self, target: Target, point: Point, preconditioner: Preconditioner, scale: float = 1.0
    ) -> None:
        self.target = target
        self.point = point
        self.preconditioner = preconditioner
        self.scale = scale

    @property
    def next_iterate(self) -> Floats:
        """Where the proposed step leads, if a method can say that without a search."""
        return self.point.theta

    @abstractmethod
    def propose(self) -> float:
        """Choose the next step, and return the decrease that the method's model predicts."""

    @abstractmethod
    def step(self) -> Evaluating[float]:
        """Move ``point`` along the proposed step. Return the share of it taken, or 0 on failure."""
