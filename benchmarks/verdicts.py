"""The gate's decisions, apart from the measuring."""

import statistics
from collections.abc import Callable, Iterable
from typing import NamedTuple

SLOWER = 1.15  # half-way to the 30% that must be caught, and above the noise of shared machines
HUNGRIER, SPARE_BYTES = 1.25, 2**19
WORSE = 1.01  # of the loss, which a change of shuffle or schedule may move a little
MEASUREMENTS = 3  # that must all agree, each in fresh processes

PASSED, REGRESSED, BROKEN = 0, 1, 2  # exit statuses


class Side(NamedTuple):
    """One tree's measurement of one case."""

    seconds: tuple[float, ...] = ()
    peak: int = 0
    loss: float = 0.0
    error: str = ""


class Finding(NamedTuple):
    """What is wrong with a case."""

    status: int
    text: str


def slowdown(old: Side, new: Side) -> float:
    """The median ratio of runs that were taken back to back, which cancels drifting load."""
    return statistics.median(b / a for a, b in zip(old.seconds, new.seconds, strict=True))


def judge(old: Side, new: Side) -> Finding | None:
    """Compare one measurement. A case that the baseline cannot run is new, and passes."""
    if new.error:
        return Finding(BROKEN, new.error)
    if old.error:
        return None
    if not new.loss <= old.loss * WORSE:
        return Finding(BROKEN, f"wrong answer: the loss is {new.loss:.6g}, and was {old.loss:.6g}")
    if new.peak > old.peak * HUNGRIER + SPARE_BYTES:
        return Finding(
            REGRESSED, f"takes {new.peak / 1e6:.1f} MB, and took {old.peak / 1e6:.1f} MB"
        )
    if slowdown(old, new) > SLOWER:
        return Finding(REGRESSED, f"takes {slowdown(old, new):.2f} times as long")
    return None


def decide(
    old_names: Iterable[str],
    new_names: list[str],
    measure: Callable[[list[str]], dict[str, tuple[Side, Side]]],
) -> dict[str, Finding]:
    """Measure every case, and then the suspects again, until each is cleared or confirmed."""
    findings = {
        name: Finding(REGRESSED, "has vanished") for name in old_names if name not in new_names
    }
    suspects: dict[str, Finding | None] = dict.fromkeys(new_names)
    for attempt in range(MEASUREMENTS):
        sides = measure(list(suspects)) if suspects else {}
        if attempt == 0 and all(old.error for old, _ in sides.values()):
            return {"the baseline": Finding(BROKEN, "ran no case, so nothing was compared")}
        suspects = {name: found for name, pair in sides.items() if (found := judge(*pair))}
        findings |= {name: found for name, found in suspects.items() if found.status == BROKEN}
        suspects = {name: found for name, found in suspects.items() if name not in findings}
    return findings | suspects
