"""Counts a fit's passes over its source, records their history and shares them between targets."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastgd.data.moments import Moments
from fastgd.data.source import Source
from fastgd.kernels.machine.arrays import Floats
from fastgd.solvers.objective import Objective, Point
from fastgd.solvers.optimum.track import Evaluating, Track


class Halt(Exception):
    """The fit must end where it is. The argument is the reason."""


class Passes:
    """The source, with a budget. ``observe`` follows each pass, and may return True to stop."""

    def __init__(
        self, source: Source, objective: Objective, max_iter: int, observe: Callable[[], bool]
    ) -> None:
        self.source, self.objective = source, objective
        self.max_iter, self.observe = max_iter, observe
        self.center: Floats = np.empty(0)
        self.weight = 0.0
        self.tracks: list[Track] = []
        self.history: list[float] = []
        self._open = False

    @property
    def value(self) -> float:
        """The objective as it stands, averaged over the targets."""
        return sum(track.value for track in self.tracks) / len(self.tracks)

    def close_pass(self) -> bool:
        """Record what the last pass led to, once that is known. Return whether to stop."""
        if not self._open or not self.tracks:
            return False
        self._open = False
        self.history.append(self.value)
        return self.observe()

    def _begin(self) -> None:
        if self.close_pass():
            raise Halt("callback")
        if len(self.history) >= self.max_iter:
            raise Halt("max_iter")
        self._open = True

    def moments(self, **options: Any) -> Moments:
        """One pass for ``Source.moments``."""
        self._begin()
        return self.source.moments(**options)

    def run(self, descents: list[Evaluating[bool]]) -> bool:
        """Run a descent for each track, sharing passes. Return whether all converged."""
        running, asked, converged = dict(enumerate(descents)), {}, True
        points: dict[int, Point] = {}
        while True:
            for k, descent in list(running.items()):
                try:
                    asked[k] = descent.send(points.get(k))  # type: ignore[arg-type]
                except StopIteration as end:
                    converged &= bool(end.value)
                    del running[k]
            if not running:
                return converged
            self._begin()
            thetas = [asked.get(k, track.theta) for k, track in enumerate(self.tracks)]
            losses = [track.loss for track in self.tracks]
            means = self.source.gradient(self.center, np.array(thetas), losses) / self.weight
            points = {k: self.objective.from_sums(thetas[k], losses[k], means[k]) for k in running}
