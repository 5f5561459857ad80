"""The contests of ``benchmarks.compare``, in groups that each have a target."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from benchmarks.race import Contest

Maker = Callable[[float], Iterator[Contest | str]]  # from a share of the rows; text is a finding


@dataclass(frozen=True)
class Group:
    """Contests with one target: for the geometric mean of the ratios, and for the lowest."""

    title: str
    make: Maker
    mean: float = 0.0
    least: float = 0.0
    quick: bool = False  # whether the quick mode runs it


GROUPS: dict[str, Group] = {}


def group(title: str, **options: float) -> Callable[[Maker], Maker]:
    """Register a group under its function's name."""

    def register(make: Maker) -> Maker:
        GROUPS[make.__name__] = Group(title, make, **options)
        return make

    return register
