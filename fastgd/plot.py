"""Pictures of fits and descents. Each function takes a ``DescentResult`` or a fitted estimator.

All but ``cost_surface`` also take a fitted ``Pipeline`` that ends in such an estimator.
Large tables are drawn from a sample of their rows, so a picture takes the same time at any size.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from fastgd import parameters
from fastgd.data.labels import as_text, require_same_target_order
from fastgd.data.memory.table import Table
from fastgd.extras import require
from fastgd.kernels.machine.arrays import Floats
from fastgd.plot_rows import RawSample, final_step, takes_raw_rows
from fastgd.solvers.model import Model
from fastgd.solvers.results import DescentResult

MOST_POINTS = 20_000
_MOST_LEVELS = 40  # the commonest, whose names still fit along an axis
_CURVE_POINTS = 300


def _axes(ax: Any, **options: Any) -> Any:
    if ax is None:
        return (
            require("matplotlib.pyplot", "plot").figure(layout="constrained").add_subplot(**options)
        )
    return ax


def _legend(ax: Any, lines: list[Any]) -> None:
    """Label the lines with the user's words as they stand, not as Matplotlib's mathematics."""
    if lines:
        legend = ax.legend(lines, ["line"] * len(lines))
        for text, line in zip(legend.get_texts(), lines, strict=True):
            text.set(text=line.get_label(), parse_math=False, usetex=False)


def _label(ax: Any, x: Any, y: Any) -> None:
    ax.set_xlabel(str(x), parse_math=False, usetex=False)
    ax.set_ylabel(str(y), parse_math=False, usetex=False)


def _named(runs: Any) -> dict[str, Any]:
    if isinstance(runs, Mapping):
        return {str(name): run for name, run in runs.items()}
    if isinstance(runs, Sequence):
        return {f"run {k + 1}": run for k, run in enumerate(runs)}
    return {} if runs is None else {"": runs}


def _model(run: Any, table: Table) -> Model:
    if isinstance(run, DescentResult):
        d = len(run.theta) - 1
        model, names = Model(None, np.zeros(d), np.roll(run.theta, -1)[None]), None
    elif hasattr(run, "_current") and hasattr(run, "coef_"):
        if run._design is not None and run._design.n_extra:
            raise ValueError("This plot needs a fit without factors or gaps.")
        model, d, names = run._current(), run.n_features_in_, run._fitted_labels()
        require_same_target_order(run._target_labels, table.target_labels)
    else:
        raise TypeError(f"Expected a DescentResult or a fitted fastgd estimator; got {run!r}.")
    if table.n_features != d or len(model.thetas) != table.n_targets:
        raise ValueError(
            f"X and y must have the {d} columns and {len(model.thetas)} targets of the fit."
        )
    if names is not None and as_text(table.labels) not in (None, names):
        raise ValueError(f"X must have the columns of the fit, in their order: {names}.")
    return model


def _sample(X: Any, y: Any, target: int) -> tuple[Table, Table, Floats]:
    """The table, a dense copy of some of its rows, and their targets."""
    table = Table.read(X, y, None, -1, allow_flat=True).require_rows()
    parameters.check_integer("target", target, 0, table.n_targets - 1)
    some = table.spread(MOST_POINTS)
    return table, some, some.y[some.rows if some.rows.size else slice(None), target]


def _scatter(ax: Any, x: Floats, y: Floats, total: int) -> Any:
    label = "data" if len(x) == total else f"{len(x):,} of {total:,} rows"
    faint = float(np.clip(30 / np.sqrt(len(x)), 0.15, 0.8))
    size = float(np.clip(600 / np.sqrt(len(x)), 4, 24))
    return ax.scatter(x, y, s=size, alpha=faint, linewidths=0, rasterized=True, label=label)


def _fitted(table: Table, model: Model, target: int) -> Floats:
    features = table.in_basis(model.basis).features
    return features.predict(model.center, model.thetas, table.rows)[:, target]


def _name_of(y: Any) -> str:
    return name if isinstance(name := getattr(y, "name", None), str) and name else "y"


def _chosen(feature: int | str | None, labels: list[Any] | None, d: int) -> tuple[int, Any]:
    """The position and the name of the column to draw against."""
    j = labels.index(feature) if labels and feature in labels else feature or 0
    parameters.check_integer("feature", j, 0, d - 1, also=labels or ())
    return int(j), labels[int(j)] if labels else "x" if d == 1 else f"x{j}"


def _against_prediction(fitted: Floats, observed: Floats, total: int, y: Any, ax: Any) -> Any:
    ends = np.array([fitted.min(), fitted.max()])
    line = ax.plot(ends, ends, "C1", lw=2, label="perfect prediction")
    _legend(ax, [_scatter(ax, fitted, observed, total), *line])
    _label(ax, f"predicted {_name_of(y)}", _name_of(y))
    return ax


def _fit_of_raw_rows(sample: RawSample, y: Any, feature: int | str | None, ax: Any) -> Any:
    d, observed, total = len(sample.is_factor), sample.observed, sample.n_rows
    if feature is None and d > 1:
        return _against_prediction(sample.fitted, observed, total, y, ax)
    j, name = _chosen(feature, sample.labels, d)
    legend = "fit" if d == 1 else "fit, other columns at typical values"
    if sample.is_factor[j]:
        names, places, fitted = sample.by_level(j, _MOST_LEVELS)
        shown = places >= 0
        jitter = np.random.default_rng(0).uniform(-0.3, 0.3, len(places))
        points = _scatter(ax, (places + jitter)[shown], observed[shown], total)
        line = ax.plot(range(len(names)), fitted, "C1_", markersize=14, mew=2, label=legend)
        ax.set_xticks(range(len(names)), names, rotation=90, parse_math=False, usetex=False)
    else:
        x, grid, fitted = sample.along(j, _CURVE_POINTS)
        points = _scatter(ax, x, observed, total)
        line = ax.plot(grid, fitted, "C1", lw=2, label=legend)
    _legend(ax, [points, *line])
    _label(ax, name, _name_of(y))
    return ax


def fit(
    model: Any, X: Any, y: Any, *, feature: int | str | None = None, target: int = 0, ax: Any = None
) -> Any:
    """Draw the data with its fitted line or curve.

    Parameters
    ----------
    model : DescentResult, fitted estimator or Pipeline
        The fit.
    X, y : array-like or data frame
        The rows to draw.
    feature : int or str, optional
        The column to draw against, with the others held at their means, or at their commonest
        levels. A factor is drawn by its 40 commonest levels. If X has several columns and none is
        chosen, y is drawn against its prediction.
    target : int, default=0
        Which of several targets to draw.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default a new figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    if takes_raw_rows(model):
        return _fit_of_raw_rows(RawSample(model, X, y, target, MOST_POINTS), y, feature, _axes(ax))
    table, some, observed = _sample(X, y, target)
    model, labels, d = _model(model, table), table.labels, table.n_features
    if feature is None and d > 1:
        return _against_prediction(
            _fitted(some, model, target), observed, table.n_rows, y, _axes(ax)
        )
    j, name = _chosen(feature, labels, d)
    x = _fitted(some, Model(None, np.zeros(d), np.eye(1, d + 1, j)), 0)
    grid = np.linspace(x.min(), x.max(), _CURVE_POINTS)
    rows = np.tile(some.moments(diagonal=True).mean[:d], (len(grid), 1))
    rows[:, j] = grid
    curve, ax = _fitted(Table.read(rows, grid), model, target), _axes(ax)
    legend = "fit" if d == 1 else "fit, other columns at their means"
    _legend(
        ax,
        [_scatter(ax, x, observed, table.n_rows), *ax.plot(grid, curve, "C1", lw=2, label=legend)],
    )
    _label(ax, name, _name_of(y))
    return ax


def residuals(model: Any, X: Any, y: Any, *, target: int = 0, ax: Any = None) -> Any:
    """Draw y less its prediction, against the prediction.

    Parameters
    ----------
    model : DescentResult, fitted estimator or Pipeline
        The fit.
    X, y : array-like or data frame
        The rows to draw.
    target : int, default=0
        Which of several targets to draw.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default a new figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    if takes_raw_rows(model):
        sample = RawSample(model, X, y, target, MOST_POINTS)
        fitted, observed, total = sample.fitted, sample.observed, sample.n_rows
    else:
        table, some, observed = _sample(X, y, target)
        fitted, total = _fitted(some, _model(model, table), target), table.n_rows
    ax = _axes(ax)
    _legend(ax, [_scatter(ax, fitted, observed - fitted, total)] * (len(fitted) < total))
    ax.axhline(0, color="C1", linewidth=1.5)
    _label(ax, f"predicted {_name_of(y)}", "observed less predicted")
    return ax


def history(runs: Any, *, ax: Any = None) -> Any:
    """Draw the cost against the epoch on a log scale, with any validation loss dashed.

    Parameters
    ----------
    runs : DescentResult, fitted estimator or Pipeline, or a list or dict of them
        The keys of a dict become the legend.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default a new figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    ax, lines = _axes(ax), []
    for name, given in _named(runs).items():
        run = final_step(given)
        costs = (
            run.cost_history
            if isinstance(run, DescentResult)
            else getattr(run, "loss_history_", None)
        )
        if costs is None:
            raise TypeError(f"Expected a DescentResult or a fitted fastgd estimator; got {run!r}.")
        epochs, marker = np.arange(1, len(costs) + 1), "." if len(costs) <= 40 else None
        lines += ax.plot(epochs, costs, marker=marker, label=name or "training")
        if len(held := getattr(run, "validation_loss_history_", ())):
            label = f"{name}, validation" if name else "validation"
            lines += ax.plot(
                epochs, held, "--", marker=marker, color=lines[-1].get_color(), label=label
            )
    if any(np.any(line.get_ydata() > 0) for line in lines):
        ax.set_yscale("log")
    ax.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
    _legend(ax, lines if len(lines) > 1 or isinstance(runs, Mapping) else [])
    _label(ax, "epoch", "cost")
    return ax


def cost_surface(
    runs: Any, X: Any, y: Any, *, kind: Literal["contour", "3d"] = "contour", ax: Any = None
) -> Any:
    """Draw the cost J(theta0, theta1) of a line through one column, with the paths of some runs.

    Parameters
    ----------
    runs : DescentResult or fitted estimator, a list or dict of them, or None
        A run made with ``record_path=True`` is drawn as a path, and any other as a point.
    X, y : array-like of shape (m,) or (m, 1)
        The data. It is read once, whatever its size.
    kind : {"contour", "3d"}, default="contour"
        Contour lines, or a surface in three dimensions.
    ax : matplotlib.axes.Axes, optional
        Where to draw; for "3d" it needs ``projection="3d"``. By default a new figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    parameters.check_choice("kind", kind, ["contour", "3d"])
    table = Table.read(X, y, None, -1, allow_flat=True).require_rows()
    paths = {}
    for name, run in _named(runs).items():
        path = getattr(run, "path", None)
        paths[name or "descent"] = (
            np.roll(_model(run, table).powers(), 1, axis=1) if path is None else path
        )
    if (
        table.width != 1
        or table.n_targets != 1
        or any(path.shape[1] != 2 for path in paths.values())
    ):
        raise ValueError(
            "cost_surface draws a straight line's cost: X and y must be one column each."
        )
    moments = table.moments()
    (x_mean, y_mean), ((xx, xy), (_, yy)) = moments.mean, moments.covariance
    slope = xy / xx if xx else 0.0
    best, least = np.array([y_mean - slope * x_mean, slope]), max(0.0, yy - slope * xy) / 2

    def cost(theta0: Any, theta1: Any) -> Any:
        return least + (xx * (theta1 - slope) ** 2 + (theta0 + theta1 * x_mean - y_mean) ** 2) / 2

    points = np.vstack([best, *paths.values()])
    points = points[np.isfinite(points).all(axis=1)]
    spread = np.ptp(points, axis=0)
    margin = np.where(spread > 0.01 * abs(best), 0.25 * spread, abs(best) + (best == 0))
    grid = np.meshgrid(*np.linspace(points.min(0) - margin, points.max(0) + margin, 200).T)
    surface, solid = cost(*grid), kind == "3d"
    ax = _axes(ax, **{"projection": "3d", "computed_zorder": False} if solid else {})
    if solid:
        if not hasattr(ax, "plot_surface"):
            raise ValueError('kind="3d" needs an ax made with projection="3d".')
        ax.plot_surface(
            *grid,
            surface,
            cmap="Greys_r",
            alpha=0.45,
            linewidth=0.2,
            edgecolor="0.6",
            rcount=25,
            ccount=25,
        )
        ax.set_zlabel("cost J")
    else:
        levels = least + (surface.max() - least) * np.geomspace(3e-4, 1, 12)
        ax.clabel(
            ax.contour(*grid, surface, levels, colors="0.65", linewidths=0.8),
            fontsize=7,
            fmt="%.3g",
        )

    def draw(path: Floats, style: str, **options: Any) -> list[Any]:
        return ax.plot(*path.T, *[cost(*path.T)] * solid, style, zorder=3, **options)

    lines = [
        draw(path, ".-" if len(path) > 1 else "o", markersize=4, linewidth=1.2, label=name)[0]
        for name, path in paths.items()
    ]
    _legend(ax, lines + draw(best[None], "k*", markersize=11, label="optimum"))
    _label(ax, "θ₀, the intercept", "θ₁, the slope")
    return ax
