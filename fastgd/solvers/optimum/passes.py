"""Counts a fit's passes over its source, records their history and shares them between targets."""

import math
from collections.abc import Callable

import numpy as np

from fastgd.data.source import Source
from fastgd.kernels.machine.arrays import Floats
from fastgd.solvers.optimum.problem import StopReason
from fastgd.solvers.optimum.target import Evaluating, Request, Target


class Halt(Exception):
    """The fit must end where it is."""

    def __init__(self, reason: StopReason) -> None:
        self.reason: StopReason = reason


class Passes:
    """A budget of passes. ``observe`` is told the value after each, and may return True to stop."""

    def __init__(self, max_iter: int, observe: Callable[[float], bool]) -> None:
        self.max_iter = max_iter
        self.targets: list[Target] = []
        self._observe = observe
        self._values: list[float] = []
        self._is_open = False

    @property
    def count(self) -> int:
        """The passes that have been begun."""
        return len(self._values) + self._is_open

    @property
    def value(self) -> float:
        """The objective as it stands, averaged over the targets. NaN if it is not known."""
        values = [target.estimate.value for target in self.targets]
        return sum(values) / len(values) if values else math.nan

    @property
    def history(self) -> Floats:
        """The value after each pass. Where it was not known, the next that is stands in for it."""
        values = self._values.copy()
        for k in reversed(range(len(values) - 1)):
            if math.isnan(values[k]):
                values[k] = values[k + 1]
        return np.array(values)

    def _lacks_value(self) -> bool:
        estimates = (target.estimate for target in self.targets)
        return any(math.isnan(found.value) or found.value_is_inexact for found in estimates)

    def begin(self, keeps_values: bool = True) -> None:
        """Count a pass that is about to be made, or raise ``Halt``."""
        if self.close():
            raise Halt("callback")
        # The last pass is kept for ``measure``, if there would be no value to report without it.
        reserved = self.count > 0 and (not keeps_values or self._lacks_value())
        if self.count + reserved >= self.max_iter:
            raise Halt("max_iter")
        self._is_open = True

    def close(self) -> bool:
        """Record what the last pass led to, now that it is known. Return whether to stop."""
        if not self._is_open:
            return False
        self._is_open = False
        self._values.append(self.value)
        return bool(self.targets) and self._observe(self.value)

    def measure(self, source: Source) -> None:
        """Spend a pass that is left on the value of estimates that have none to trust."""
        if self.count >= self.max_iter or not self._lacks_value():
            return
        self.close()
        self._is_open = True
        requests = [Request(target.estimate.theta, target.shape) for target in self.targets]
        for target, request, means in zip(
            self.targets, requests, self._means(source, requests), strict=True
        ):
            target.accept(target.point_from(request, means), target.estimate.gap)

    def _means(self, source: Source, requests: list[Request]) -> Floats:
        coordinates = self.targets[0].coordinates
        thetas, shapes = zip(*requests, strict=True)
        sums = source.gradient(coordinates.center, np.array(thetas), list(shapes))
        return sums / coordinates.weight

    def run(self, source: Source, descents: list[Evaluating[None]]) -> None:
        """Run a descent for each target to its end. One pass answers a request from each."""
        requests = [Request(target.estimate.theta, target.shape) for target in self.targets]
        running = dict(enumerate(descents))
        answers: Floats | list[None] = [None] * len(descents)
        while True:
            for k, descent in list(running.items()):
                try:
                    requests[k] = descent.send(answers[k])  # type: ignore[arg-type]
                except StopIteration:
                    del running[k]
            if not running:
                return
            self.begin(all(self.targets[k].is_measured_by(requests[k].shape) for k in running))
            answers = self._means(source, requests)
