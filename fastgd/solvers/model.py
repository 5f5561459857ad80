"""A fitted model in the form that is accurate to compute with."""

from typing import NamedTuple, Self

import numpy as np

from fastgd.data.polynomial import Basis
from fastgd.kernels.machine.arrays import Floats


class Model(NamedTuple):
    """(terms - center) . w + b, with a row (w, b) of ``thetas`` for each target."""

    basis: Basis | None
    center: Floats
    thetas: Floats

    def _recentered(self, center: Floats | float) -> Floats:
        thetas = self.thetas.copy()
        thetas[:, -1] += thetas[:, :-1].dot(center - self.center)
        return thetas

    def powers(self) -> Floats:
        """Rows of coefficients for the plain powers of the user's columns, intercept last."""
        thetas = self._recentered(0.0)
        return thetas if self.basis is None else self.basis.convert(thetas)

    def moved(self, basis: Basis | None, center: Floats) -> Self:
        """The same function, in another basis and about another centre."""
        model = self
        if basis is not None and self.basis is not None and basis != self.basis:
            zero = np.zeros_like(center)
            model = type(self)(basis, zero, self.basis.convert(self._recentered(zero), basis))
        return type(self)(basis, center, model._recentered(center))
