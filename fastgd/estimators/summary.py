"""A fitted model, as text."""

from typing import Any

import numpy as np

from fastgd.data.design.design import Design
from fastgd.data.polynomial import term_names
from fastgd.kernels.machine.arrays import Floats
from fastgd.solvers.model import Model

_MOST_TERMS = 200
_DIGITS, _ALL_DIGITS = 8, 17
_REASONS = {
    "converged": "within the tolerance of the optimum",
    "max_iter": "max_iter was reached",
    "stalled": "further passes were not getting closer to the optimum",
    "no_improvement": "the training loss stopped improving",
    "early_stopping": "the validation loss stopped improving; the best epoch was kept",
    "callback": "a callback asked to stop",
}


class Summary(str):
    """Text that shows as it reads at a prompt or in a notebook."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


def _printable(name: str) -> str:
    return name if name.isprintable() else repr(name)


def _listed(names: list[str]) -> str:
    more = f", and {len(names) - 20:,} more" if len(names) > 20 else ""
    return ", ".join(names[:20]) + more if names else "none"


def _coefficient_table(terms: list[str], coefficients: Floats, digits: int) -> list[str]:
    """A line for each term, given a row of coefficients for each target, intercept last."""
    shown = np.arange(len(terms))
    if len(terms) > _MOST_TERMS:
        shown = np.flatnonzero(coefficients[:, :-1].any(axis=0))[:_MOST_TERMS]
    heads = [f"target {k}" for k in range(len(coefficients))]
    rows = [("term", heads if len(heads) > 1 else ["coefficient"])]
    for j in [-1, *shown.tolist()]:
        name = "(intercept)" if j < 0 else terms[j]
        rows.append((name, [f"{c:.{digits}g}" for c in coefficients[:, j]]))
    width = max(len(name) for name, _ in rows)
    lines = [
        f"{name:<{width}}" + "".join(f"{cell:>{digits + 9}}" for cell in cells)
        for name, cells in rows
    ]
    if len(shown) < len(terms):
        lines.append(f"({len(terms) - len(shown):,} more terms are in coef_)")
    return lines


def _less(name: str, value: float) -> str:
    return f"({name} {'+' if value < 0 else '-'} {abs(value)!r})"


def centered_form(model: Model, design: Design, columns: list[str]) -> list[str]:
    """The model as ``predict`` computes it, with every digit."""
    basis, order = model.basis, design.order(model.basis)

    def table(terms: list[str], thetas: Floats) -> list[str]:
        shown = [_printable(terms[j]) for j in order]
        return _coefficient_table(shown, thetas[:, np.append(order, -1)], _ALL_DIGITS)

    lines = [
        "",
        "Those coefficients cancel, and lose digits. This form gives what predict does:",
        "",
    ]
    if basis is None or not model.is_standardized:
        terms = map(_less, design.term_names(columns, basis), model.center.tolist())
        return lines + table(list(terms), model.thetas)
    names = [f"z{j}" for j in range(design.n_numbers)]
    numbers = map(_printable, design.of_numbers(columns))
    parts = zip(names, numbers, basis.shift.tolist(), basis.scale.tolist(), strict=True)
    lines += [f"{z} = {_less(column, shift)} * {scale!r}" for z, column, shift, scale in parts]
    standardized = term_names(names, basis) + design.extra_names(columns)
    return [*lines, "", *table(standardized, model.recentered(0.0))]


def summarize(
    model: Any, coefficients: Any, loss: float, constant: Any, collinear: Any, centered: list[str]
) -> Summary:
    """The summary of an estimator, given its plain coefficients with the intercept last."""
    terms = [_printable(name) for name in model.term_names_]
    penalty = f", {model.penalty} penalty {model.alpha:g}" if model.penalty and model.alpha else ""
    epsilon = (
        ""
        if model.epsilon_ is None
        else f", epsilon {np.array2string(np.asarray(model.epsilon_), precision=4)}"
    )
    quantile = f" {model.quantile:g}" if model.loss == "quantile" else ""
    met = f"{model.loss_history_[-1]:.10g} as the last pass met the rows"
    measured = met if np.isnan(loss) else f"{loss:.10g}"
    dropped = f", without {model.n_dropped_:,} that miss a value" if model.n_dropped_ else ""
    facts = {
        "rows used": f"{model.n_samples_seen_:,}{dropped}",
        "loss": f"{measured} ({model.loss}{quantile}{epsilon}{penalty})",
        "passes": f"{model.n_iter_:,}",
        "stopped": f"{model.stop_reason_}: {_REASONS[model.stop_reason_]}",
    }
    for name, found in ("constant", constant), ("collinear", collinear):
        facts[name] = "not examined" if found is None else _listed([terms[j] for j in found])
    lines = [type(model).__name__, *(f"{name:<11}{fact}" for name, fact in facts.items()), ""]
    return Summary("\n".join(lines + _coefficient_table(terms, coefficients, _DIGITS) + centered))
