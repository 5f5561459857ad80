"""Times fastgd beside its peers, in turns, and keeps each time with the accuracy that it bought."""

import math
import statistics
import time
import tracemalloc
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

OURS = "fastgd"


@dataclass
class Contest:
    """Calls that do the same job. The one named ``OURS`` is compared with the fastest other.

    ``loss`` turns a call's result into the value that it minimised. A call whose loss is more than
    ``limit`` above the lowest, relatively, has failed. Those in ``lenient`` count at any loss, and
    those that return None, such as a bare read, have none.
    """

    label: str
    calls: dict[str, Callable[[], Any]]
    loss: Callable[[Any], float] | None = None
    limit: float = 1e-9
    lenient: tuple[str, ...] = ()
    epochs: int = 1  # times are divided by this
    lowest: float = math.inf  # an independent optimum, if the calls include no exact solver
    floor: Callable[[], None] | None = None  # a bare read, shown beside the calls but no rival


@dataclass
class Outcome:
    """What a contest measured."""

    label: str
    seconds: dict[str, list[float]] = field(default_factory=dict)
    excess: dict[str, float] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)
    floor: float | None = None

    def time(self, name: str) -> float:
        """The median time of a call."""
        return statistics.median(self.seconds[name])

    @property
    def rival(self) -> str | None:
        """The fastest peer with a right answer."""
        right = [name for name in self.seconds if name != OURS and name not in self.failed]
        return min(right, key=self.time, default=None)

    @property
    def ratios(self) -> list[float]:
        """The rival's time over ours in each round. Empty if either has no right answer."""
        if OURS in self.failed or self.rival is None:
            return []
        theirs = self.seconds[self.rival]
        return [theirs[min(k, len(theirs) - 1)] / ours for k, ours in enumerate(self.seconds[OURS])]


def clock(call: Callable[[], Any]) -> tuple[float, Any]:
    """Seconds for one call, and its result."""
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def time_per_call(call: Callable[[], Any]) -> float:
    """The mean seconds of as many calls as fill 5 ms, or of one that takes longer."""
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < 0.005 or not calls:
        call()
        calls += 1
    return elapsed / calls


def wait_for_quiet() -> None:
    """Let the last call's threads stop: BLAS's spin for a tenth of a second after their work."""
    for _ in range(50):
        used = time.process_time()
        time.sleep(0.01)
        if time.process_time() - used < 0.001:
            return


def peak_bytes(call: Callable[[], Any]) -> int:
    """The most memory that a call holds at once. Kernels allocate none that Python cannot see."""
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def race(contest: Contest, rounds: int = 5, patience: float = 1.0) -> Outcome:
    """Run a contest. A peer drops out of later rounds once it has used ``patience`` seconds."""
    outcome, losses, first = Outcome(contest.label), {}, {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name, call in contest.calls.items():
            try:
                first[name], result = clock(call)  # a warm-up, which may compile
                if contest.loss is not None and result is not None:
                    losses[name] = float(contest.loss(result))
            except Exception as error:
                outcome.failed[name] = type(error).__name__
        lowest = min([contest.lowest, *(loss for loss in losses.values() if loss == loss)])
        for name, loss in losses.items():
            outcome.excess[name] = (loss - lowest) / (lowest or 1.0)
            if not outcome.excess[name] <= contest.limit and name not in contest.lenient:
                outcome.failed[name] = f"loss {outcome.excess[name]:.0e} too high"
        running = {name: [] for name in first if name not in outcome.failed}
        for _ in range(rounds):
            for name, times in running.items():
                if name != OURS and first[name] > 5 * patience:  # too long to owe much to warming
                    times[:] = [first[name]]
                elif name == OURS or sum(times) < patience:
                    wait_for_quiet()
                    times.append(time_per_call(contest.calls[name]))
    outcome.seconds = {name: [t / contest.epochs for t in times] for name, times in running.items()}
    outcome.floor = contest.floor and min(clock(contest.floor)[0] for _ in range(3))
    return outcome
