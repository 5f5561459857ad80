"""Outcomes as Markdown tables and a chart."""

import datetime
import importlib.metadata
import platform
import statistics
from pathlib import Path

import threadpoolctl

from benchmarks import peers
from benchmarks.race import OURS, Outcome

HEAD = "| Case | fastgd | Fastest peer | Its time | Ratio (range) | Other peers |\n"
HEAD += "|---|--:|---|--:|--:|---|"
PACKAGES = (
    "numpy numba scikit-learn jax scikit-learn-intelex glum within-py pyfixest skglm "
    "celer pyqreg2 statsmodels pyarrow dask dask-ml"
)


def machine() -> str:
    """The hardware, versions and threads of this run."""
    cpu, info = platform.processor(), Path("/proc/cpuinfo")
    if info.exists() and "model name" in (text := info.read_text()):
        cpu = text.split("model name")[1].split("\n")[0].strip("\t :") + " with AVX-512" * (
            "avx512f" in text
        )
    installed = {d.name.lower(): d.version for d in importlib.metadata.distributions()}
    versions = ", ".join(
        f"{name} {installed[name]}" for name in PACKAGES.split() if name in installed
    )
    pools = threadpoolctl.ThreadpoolController().select(user_api="blas").info()
    blas = ", ".join(
        sorted({f"{p['internal_api']} {p.get('architecture', '')}".strip() for p in pools})
    )
    return (
        f"Measured on {datetime.date.today()}: {cpu}, {peers.THREADS} threads, "
        f"{platform.system()}, Python {platform.python_version()}, {versions}; BLAS: {blas}."
    )


def duration(seconds: float) -> str:
    """Three figures, in a fitting unit."""
    unit, name = (
        (1, "s") if seconds >= 0.9995 else (1e-3, "ms") if seconds >= 9.995e-4 else (1e-6, "µs")
    )
    return f"{seconds / unit:.3g} {name}"


def times(ratio: float) -> str:
    """A ratio, to the figures that mean something."""
    return f"{ratio:,.0f}" if ratio >= 10 else f"{ratio:.1f}" if ratio >= 2 else f"{ratio:.2f}"


def row(outcome: Outcome) -> str:
    """One line of a table. In brackets is a loss's relative excess over the lowest."""

    def cell(name: str) -> str:
        if name in outcome.failed:
            return f"failed: {outcome.failed[name]}"
        excess = outcome.excess.get(name)
        accuracy = "" if excess is None else f" ({excess:.0e})" if excess > 1e-14 else " (0)"
        return duration(outcome.time(name)) + accuracy

    rival, ratios, verdict = outcome.rival, outcome.ratios, "none"
    if ratios:
        middle = statistics.median(ratios)
        verdict = f"{times(middle)}x ({times(min(ratios))} to {times(max(ratios))})"
        verdict = f"**{verdict}, slower**" if middle < 1 else verdict
    others = "; ".join(
        f"{name} {cell(name)}"
        for name in {**outcome.seconds, **outcome.failed}
        if name not in (OURS, rival)
    )
    others = "; ".join(
        filter(None, [others, outcome.floor and f"bare read {duration(outcome.floor)}"])
    )
    cells = outcome.label, cell(OURS), rival or "", cell(rival) if rival else "", verdict, others
    return f"| {' | '.join(cells)} |"


def medians(outcomes: list[Outcome]) -> list[float]:
    """The ratio of each outcome that has one."""
    return [statistics.median(outcome.ratios) for outcome in outcomes if outcome.ratios]


def verdict(outcomes: list[Outcome], mean: float, least: float) -> str:
    """The geometric mean and the lowest ratio, each beside its target."""
    ratios, parts = medians(outcomes), []
    if ratios and (mean or least):
        figures = (
            ("Geometric mean", statistics.geometric_mean(ratios), mean),
            ("Lowest", min(ratios), least),
        )
        for name, figure, target in figures:
            aim = (
                f" (target {times(target)}x: {'met' if figure >= target else '**missed**'})"
                if target
                else ""
            )
            parts.append(f"{name} {times(figure)}x{aim}.")
    if any(OURS in outcome.failed for outcome in outcomes):
        parts.append("**fastgd failed a case.**")
    return " ".join(parts)


def chart(groups: dict[str, list[Outcome]], path: Path) -> None:
    """A dot for each contest, on a log scale of how many times faster fastgd is."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 0.34 * len(groups) + 1), layout="constrained")
    ax = figure.subplots()
    for k, outcomes in enumerate(groups.values()):
        ratios = medians(outcomes)
        ax.scatter(
            ratios,
            [k] * len(ratios),
            c=["#1f77b4" if r >= 1 else "#d62728" for r in ratios],
            alpha=0.7,
            zorder=3,
        )
    ax.axvline(1, color="black", linewidth=1)
    ax.set(
        xscale="log",
        xlabel="times faster than the fastest peer (a dot for each case)",
        ylim=(len(groups) - 0.4, -0.6),
    )
    ax.set_yticks(range(len(groups)), groups, fontsize=8)
    ax.set_xticks([0.5, 1, 2, 5, 10, 20, 50, 100], ["0.5", "1", "2", "5", "10", "20", "50", "100"])
    ax.grid(alpha=0.25)
    figure.savefig(path, dpi=110)


def replace_section(page: Path, name: str, text: str) -> None:
    """Put text between a page's markers for ``name``."""
    start, end = f"<!-- {name} -->\n", f"<!-- end of {name} -->\n"
    before, rest = page.read_text().split(start)
    page.write_text(f"{before}{start}{text.strip()}\n{end}{rest.split(end)[1]}")
