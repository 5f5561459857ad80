"""The linear map from the terms of one design to those of another, of the same columns.

More rows bring new levels and gap terms, which were zero in the rows before. They also move the
fill values, and x filled with c + delta is x filled with c, plus delta times its gap term.
"""

from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from fastgd.data.coded_moments import CodedMoments
from fastgd.data.design.design import Design
from fastgd.data.moments import Moments
from fastgd.data.polynomial import Basis
from fastgd.kernels.layouts import NO_TERM
from fastgd.kernels.machine.arrays import EPS, Floats, Indices
from fastgd.kernels.sums.gaps import WEIGHT


class Change:
    """The map, in solver order. With a ``basis`` it leaves out the fills, which are not linear."""

    def __init__(self, old: Design, new: Design, basis: Basis | None) -> None:
        self._new = new
        self.width = new.width(basis)
        self.basis = None if basis is None else replace(basis, n_extra=new.n_extra)
        if self.basis is not None and self.basis.movable:
            # A column that was empty throughout is a constant, and z stays as it was.
            moves = (new.fills - old.fills) * (old.observed[WEIGHT] == 0)
            self.basis = replace(self.basis, shift=self.basis.shift + moves)
        first_gap = self.width - new.n_extra
        self._levels = new.places_of(old)
        groups = [np.arange(first_gap), new.gaps().terms[old.gappy], *self._levels]
        starts = [0, first_gap, *(span.start for span in new.spans(basis))]
        # The new term of each old one.
        self._places = np.concatenate(
            [np.where(g == NO_TERM, g, g + start) for g, start in zip(groups, starts, strict=True)]
        )
        # Each old reference that now has a term, and the old terms of its factor.
        references = [
            (self._places[span.start], span) for span in old.spans(basis) if old.drop_first
        ]
        self.restored = [(int(term), span) for term, span in references if term != NO_TERM]
        self._refilled = old.gappy if basis is None else old.gappy[:0]
        self._marks = first_gap + np.arange(len(self._refilled))
        self._deltas = (new.fills - old.fills)[self._refilled]

    @property
    def is_identity(self) -> bool:
        """Whether the terms are the same in both designs, but for a reference's, which is zero."""
        is_kept = (self._places == np.arange(len(self._places))) | (self._places == NO_TERM)
        return len(self._places) == self.width and bool(is_kept.all()) and not self._deltas.any()

    def placed(self, values: Floats, blank: float = 0.0) -> Floats:
        """Values for each old term, along the last axis, at the places of the new ones."""
        placed = np.full((*values.shape[:-1], self.width + 1), blank)
        placed[..., self._places] = values  # those without a term land in the spare last place
        return placed[..., :-1]

    def of_terms(self, terms: Floats, ones: Floats | float = 0.0) -> Floats:
        """The new terms of a linear combination of rows, whose column of ones comes to ``ones``."""
        new = self.placed(terms)
        new[..., self._refilled] += self._deltas * terms[..., self._marks]
        for term, span in self.restored:
            new[..., term] = ones - terms[..., span].sum(axis=-1)
        return new

    def of_coefficients(self, coefficients: Floats) -> Floats:
        """Coefficients that give the same predictions, unless a term in use has gone."""
        old = np.array(coefficients)
        old[..., self._marks] -= self._deltas * old[..., self._refilled]
        return self.placed(old)

    def _matrix(self, old_width: int, new_width: int, n_targets: int) -> Any:
        """The map of the first terms, followed by the targets."""
        from scipy import sparse

        kept = np.flatnonzero(self._places[:old_width] != NO_TERM)
        targets = np.arange(n_targets)
        rows = np.concatenate([self._places[kept], new_width + targets, self._refilled])
        columns = np.concatenate([kept, old_width + targets, self._marks])
        values = np.append(np.ones(len(kept) + n_targets), self._deltas)
        shape = new_width + n_targets, old_width + n_targets
        return sparse.csr_array((values, (rows, columns)), shape)

    def _of_first_terms(self, moments: Moments, width: int) -> tuple[Moments, Any]:
        matrix = self._matrix(moments.width, width, len(moments.origin) - moments.width)
        n_numbers, basis, precision = self._new.n_numbers, self.basis, moments.precision
        if basis is not None:
            basis = replace(basis, n_extra=width - basis.n_monomials)
        elif isinstance(precision, np.ndarray):
            precision = np.append(precision[:n_numbers], np.full(width - n_numbers, EPS))
        steady = None if moments.steady is None else moments.steady[:n_numbers]
        changes = {"width": width, "basis": basis, "precision": precision, "steady": steady}
        return replace(moments.mapped(matrix), **changes), matrix  # type: ignore[arg-type]

    def of_moments(self, moments: Moments) -> Moments:
        """The moments of the same rows. A level that was a reference has no rows in them."""
        if not isinstance(moments, CodedMoments):
            return self._of_first_terms(moments, self.width)[0]
        firsts: Indices = self._new.firsts
        numbers, matrix = self._of_first_terms(moments.numbers, self.width - int(firsts[-1]))
        levels = moments.levels.mapped(matrix).renumbered(self._levels, firsts)
        return CodedMoments.join(numbers, levels._replace(is_complete=not self._new.drop_first))


class Survey(NamedTuple):
    """The design of some rows, and their moments in it. Surveys add up in any order."""

    design: Design
    moments: Moments

    @property
    def n_values(self) -> int:
        """About how many values are stored."""
        return self.moments.n_values

    def in_design(self, design: Design) -> Self:
        """The same rows in a design that has all of their levels."""
        change = Change(self.design, design, self.moments.basis)
        return type(self)(design, change.of_moments(self.moments))

    def __add__(self, other: Self) -> Self:  # type: ignore[override]
        design = self.design + other.design
        return type(self)(design, self.in_design(design).moments + other.in_design(design).moments)
