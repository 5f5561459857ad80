"""A fitted model, as text."""

from typing import Any

import numpy as np

_MOST_TERMS = 200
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


def summarize(model: Any, coefficients: Any, loss: float, constant: Any, collinear: Any) -> Summary:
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
    facts = {
        "rows used": f"{model.n_samples_seen_:,}",
        "loss": f"{measured} ({model.loss}{quantile}{epsilon}{penalty})",
        "passes": f"{model.n_iter_:,}",
        "stopped": f"{model.stop_reason_}: {_REASONS[model.stop_reason_]}",
    }
    for name, found in ("constant", constant), ("collinear", collinear):
        facts[name] = "not examined" if found is None else _listed([terms[j] for j in found])
    shown = np.arange(len(terms))
    if len(terms) > _MOST_TERMS:
        shown = np.flatnonzero(coefficients[:, :-1].any(axis=0))[:_MOST_TERMS]
    heads = (
        [f"target {k}" for k in range(len(coefficients))]
        if len(coefficients) > 1
        else ["coefficient"]
    )
    rows = [("term", heads), ("(intercept)", [f"{c:.8g}" for c in coefficients[:, -1]])]
    rows += [(terms[j], [f"{c:.8g}" for c in coefficients[:, j]]) for j in shown]
    width = max(len(name) for name, _ in rows)
    lines = [type(model).__name__, *(f"{name:<11}{fact}" for name, fact in facts.items()), ""]
    lines += [f"{name:<{width}}" + "".join(f"{cell:>17}" for cell in cells) for name, cells in rows]
    if len(shown) < len(terms):
        lines.append(f"({len(terms) - len(shown):,} more terms are in coef_)")
    return Summary("\n".join(lines))
