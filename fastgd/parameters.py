"""Checks on single arguments, with messages that name them."""

import functools
import math
import numbers
from collections.abc import Collection
from typing import Any

import numpy as np

# The plain types come first, since asking an abstract class takes ten times as long.
_FLAGS, _INTEGERS, _REALS = (bool, np.bool_), (int, numbers.Integral), (float, int, numbers.Real)
_GENERATORS = np.random.Generator, np.random.RandomState


def _refuse(name: str, wanted: str, value: Any, also: Collection[Any]) -> ValueError:
    choices = " or ".join([wanted, *map(repr, also)] if wanted else map(repr, also))
    return ValueError(f"{name} must be {choices}; got {value!r}.")


def _is_among(value: Any, choices: Collection[Any]) -> bool:
    return (value is None or isinstance(value, str)) and value in choices


def check_choice(name: str, value: Any, choices: Collection[str | None]) -> None:
    """Require one of a few words."""
    if not _is_among(value, choices):
        raise _refuse(name, "", value, choices)


def check_flag(name: str, value: Any) -> None:
    """Require True or False."""
    if not isinstance(value, _FLAGS):
        raise _refuse(name, "True or False", value, ())


def check_integer(
    name: str, value: Any, low: int, high: float = math.inf, *, also: Collection[Any] = ()
) -> None:
    """Require an integer from ``low`` to ``high``, or one of ``also``."""
    within = isinstance(value, _INTEGERS) and low <= int(value) <= high
    if not (within or _is_among(value, also)):
        limits = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise _refuse(name, f"an integer {limits}", value, also)


def check_number(name: str, value: Any, interval: str, *, also: Collection[Any] = ()) -> None:
    """Require a number in an interval written like ``"[0, inf)"``, or one of ``also``."""
    if _is_among(value, also):
        return
    low, high = _ends(interval)
    if isinstance(value, bool) or not (isinstance(value, _REALS) and low <= float(value) <= high):
        raise _refuse(name, f"a number in {interval}", value, also)


@functools.cache
def _ends(interval: str) -> tuple[float, float]:
    """The least and the greatest float in an interval."""
    low, high = map(float, interval[1:-1].split(","))
    return (
        low if interval[0] == "[" else math.nextafter(low, high),
        high if interval[-1] == "]" else math.nextafter(high, low),
    )


def check_columns(name: str, value: Any, word: str) -> None:
    """Require a word, or a collection of columns."""
    is_collection = isinstance(value, Collection) and not isinstance(value, str)
    if not (is_collection or _is_among(value, [word])):
        raise _refuse(name, "a list of names or positions", value, [word])


def check_n_jobs(n_jobs: Any) -> None:
    """Require a thread count in scikit-learn's convention."""
    if n_jobs is not None and not (isinstance(n_jobs, _INTEGERS) and n_jobs != 0):
        raise _refuse("n_jobs", "an integer other than 0", n_jobs, [None])


def check_seed(random_state: Any) -> None:
    """Require a seed, or one of NumPy's generators."""
    if not isinstance(random_state, _GENERATORS):
        check_integer("random_state", random_state, 0, also=[None])


def as_generator(random_state: Any) -> np.random.Generator | np.random.RandomState:
    """NumPy's generator for a seed, or the generator that was passed."""
    return (
        random_state
        if isinstance(random_state, _GENERATORS)
        else np.random.default_rng(random_state)
    )


def draw_key(generator: np.random.Generator | np.random.RandomState) -> int:
    """A key for a series of permutations."""
    return int.from_bytes(generator.bytes(7), "little")
