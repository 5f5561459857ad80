"""The fitted map from the user's columns to terms.

Solvers number the terms: numeric columns, their products, gap terms, and each factor's levels. That
is "solver order". ``coef_`` has each column's terms where the column stood, and the products last.
A reference level keeps its place in solver order, as a term that is always zero.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from fastgd.data.design import ambiguity
from fastgd.data.design.levels import MISSING, Levels
from fastgd.data.polynomial import Basis, term_names
from fastgd.kernels.layouts import NO_TERM, Gaps
from fastgd.kernels.machine.arrays import Floats, Indices, Mask
from fastgd.kernels.sums.gaps import GAPS, MEAN, WEIGHT

MAX_LEVELS = 2**27  # of all the factors; a model of that many takes 1 GB for each target


def merge_observed(first: Floats, second: Floats, out: Floats) -> None:
    """Merge two results of ``kernels.sums.gaps.observed_means``."""
    weight = first[WEIGHT] + second[WEIGHT]
    share = np.divide(second[WEIGHT], weight, out=np.zeros_like(weight), where=weight > 0)
    out[MEAN] = first[MEAN] + share * (second[MEAN] - first[MEAN])
    out[WEIGHT], out[GAPS] = weight, first[GAPS] + second[GAPS]


@dataclass(frozen=True, eq=False)
class Design:
    """What some rows have shown of their columns. Designs of the same columns add up."""

    is_factor: Mask  # for each column
    factors: list[Levels]
    observed: Floats  # of the numeric columns, if gaps are imputed; otherwise zeros
    missing: str
    drop_first: bool = False

    @classmethod
    def plain(cls, n_features: int) -> Self:
        """Numbers without gaps."""
        return cls(np.zeros(n_features, bool), [], np.zeros((3, n_features)), "raise")

    def __add__(self, other: Self) -> Self:
        observed = np.empty_like(self.observed)
        with np.errstate(invalid="ignore"):
            merge_observed(self.observed, other.observed, observed)
        factors = [mine + theirs for mine, theirs in zip(self.factors, other.factors, strict=True)]
        return replace(self, factors=factors, observed=observed)

    def __post_init__(self) -> None:
        if (count := sum(map(len, self.factors))) > MAX_LEVELS:
            raise ValueError(f"The factors have {count:,} levels, and the limit is {MAX_LEVELS:,}.")

    @property
    def n_numbers(self) -> int:
        """The number of numeric columns."""
        return int(self.observed.shape[1])

    @property
    def gappy(self) -> Indices:
        """The numeric columns that have a gap term."""
        return np.flatnonzero(self.observed[GAPS])

    @property
    def firsts(self) -> Indices:
        """Where each factor's levels start among those of all, and where the last end."""
        return np.cumsum([0, *map(len, self.factors)], dtype=np.int64)

    @property
    def n_extra(self) -> int:
        """The number of gap terms and levels."""
        return len(self.gappy) + sum(map(len, self.factors))

    @property
    def n_values(self) -> int:
        """About how many values are stored."""
        return self.n_numbers + self.n_extra

    @property
    def fills(self) -> Floats:
        """The mean of each numeric column."""
        return self.observed[MEAN]

    def gaps(self) -> Gaps:
        """The recipe for kernels."""
        terms, gappy = np.full(self.n_numbers, NO_TERM), self.gappy
        terms[gappy] = np.arange(len(gappy))
        return Gaps(np.array(self.fills), terms, len(gappy))

    def width(self, basis: Basis | None) -> int:
        """The number of terms in solver order."""
        return (self.n_numbers if basis is None else basis.n_monomials) + self.n_extra

    def spans(self, basis: Basis | None) -> list[slice]:
        """Each factor's terms, in solver order."""
        edges = (self.firsts + (self.width(basis) - self.firsts[-1])).tolist()
        return list(map(slice, edges[:-1], edges[1:]))

    def order(self, basis: Basis | None) -> Indices:
        """The place in solver order of each entry of ``coef_``."""
        first_gap = self.width(basis) - self.n_extra
        numbers = np.flatnonzero(~self.is_factor)
        products = np.full(first_gap - len(numbers), len(self.is_factor))
        levels = np.repeat(np.flatnonzero(self.is_factor), np.diff(self.firsts))
        columns = np.concatenate([numbers, products, numbers[self.gappy], levels])
        order = np.argsort(columns, kind="stable")
        if self.drop_first:
            return order[~np.isin(order, [span.start for span in self.spans(basis)])]
        return order

    def places_of(self, other: "Design") -> list[Indices]:
        """For each factor, the level here of each of the other's; or NO_TERM, if it has no term."""
        places = [a.places_of(b) for a, b in zip(self.factors, other.factors, strict=True)]
        return [np.where(p == 0, NO_TERM, p) for p in places] if self.drop_first else places

    def of_factors(self, values: Sequence[Any]) -> list[Any]:
        """Of a value for each column, those of the factors."""
        return list(itertools.compress(values, self.is_factor))

    def of_numbers(self, values: Sequence[Any]) -> list[Any]:
        """Of a value for each column, those of the numeric columns."""
        return list(itertools.compress(values, ~self.is_factor))

    def extra_names(self, columns: Sequence[str]) -> list[str]:
        """The names of the gap terms and levels, in solver order."""
        numbers = self.of_numbers(columns)
        names = [f"{numbers[j]}[{MISSING}]" for j in self.gappy]
        for column, levels in zip(self.of_factors(columns), self.factors, strict=True):
            names += [f"{column}[{name}]" for name in levels.names()]
        return names

    def term_names(self, columns: Sequence[str], basis: Basis | None) -> list[str]:
        """A name for each term, in solver order."""
        return term_names(self.of_numbers(columns), basis) + self.extra_names(columns)

    def check(self, labels: Sequence[Any] | None, least_rows: int) -> None:
        """Refuse numbers that are stored as text. With enough rows, warn of identifiers."""
        columns = self.of_factors(labels or range(len(self.is_factor)))
        for column, levels in zip(columns, self.factors, strict=True):
            if levels.is_inferred:
                ambiguity.refuse_numbers_as_text(levels, column)
            ambiguity.refuse_number_and_its_text(levels, column)
        for column, levels in zip(columns, self.factors, strict=True):
            ambiguity.warn_of_identifier(levels, column, least_rows)
