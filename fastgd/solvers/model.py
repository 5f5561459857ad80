"""A fitted model in the form that is accurate to compute with."""

from typing import NamedTuple, Self

import numpy as np

from fastgd.data.design.change import Change
from fastgd.data.polynomial import Basis
from fastgd.kernels.machine.arrays import Floats

# Plain coefficients "cancel" if their parts of a prediction are this many times its size. The
# eight digits that a summary prints then leave two, and float64 itself only ten.
_CANCELLATION = 1e6


class Model(NamedTuple):
    """(terms - center) . w + b, with a row (w, b) of ``thetas`` for each target."""

    basis: Basis | None
    center: Floats
    thetas: Floats

    def recentered(self, center: Floats | float) -> Floats:
        """The thetas that give the same function about another centre."""
        thetas = self.thetas.copy()
        thetas[:, -1] += thetas[:, :-1].dot(center - self.center)
        return thetas

    def powers(self) -> Floats:
        """Rows of coefficients for the plain powers of the user's columns, intercept last."""
        thetas = self.recentered(0.0)
        return thetas if self.basis is None else self.basis.convert(thetas)

    @property
    def is_standardized(self) -> bool:
        """Whether the terms are powers of shifted and scaled columns."""
        return self.basis is not None and not self.basis.is_plain

    def cancels(self, powers: Floats, target_sizes: Floats | None = None) -> bool:
        """Whether ``powers`` lose digits of a typical prediction that this form keeps.

        Standardised terms have a size near 1. For any others, the sizes of y must be given.
        """
        terms, sizes = np.abs(self.center), target_sizes
        if self.basis is not None and self.is_standardized:
            columns = np.abs(self.basis.shift) + 1 / self.basis.scale
            with np.errstate(over="ignore"):
                terms = self.basis.expand(columns[None], np, 1.0)[0]
            sizes = np.abs(self.thetas).sum(axis=1)
        if sizes is None:
            return False
        return bool(np.count_nonzero(np.abs(powers[:, :-1]).dot(terms) > _CANCELLATION * sizes))

    def changed(self, change: Change) -> Self:
        """The same function, in another design. ``change`` must have been made for this basis."""
        coefficients = change.of_coefficients(self.thetas[:, :-1])
        thetas = np.column_stack([coefficients, self.thetas[:, -1]])
        return type(self)(change.basis, change.of_terms(self.center), thetas)

    def with_centered_levels(
        self, spans: list[slice], weights: list[Floats], has_intercept: bool
    ) -> Self:
        """The same function of known levels, with each factor's coefficients averaging zero.

        Their means go to the intercept; or, if there is none, to the first factor.
        """
        thetas = self.thetas.copy()
        for span, own in list(zip(spans, weights, strict=True))[not has_intercept :]:
            means = thetas[:, span] @ own[:, None] / own.sum()
            thetas[:, span] -= means * (own > 0)
            if has_intercept:
                thetas[:, -1:] += means * (1.0 - self.center[span].sum())
            else:
                thetas[:, spans[0]] += means
        return self._replace(thetas=thetas)

    def moved(self, basis: Basis | None, center: Floats) -> Self:
        """The same function, in another basis and about another centre."""
        model = self
        if basis is not None and self.basis is not None and basis != self.basis:
            zero = np.zeros_like(center)
            model = type(self)(basis, zero, self.basis.convert(self.recentered(zero), basis))
        return type(self)(basis, center, model.recentered(center))
