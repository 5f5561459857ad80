"""Set fastgd beside its peers and the bare-read floor: ``python -m benchmarks.compare``."""

import argparse
import sys
from pathlib import Path

from benchmarks import report
from benchmarks.contests import (  # noqa: F401
    GROUPS,
    epochs,
    factors,
    fits,
    large,
    process,
    stochastic,
    sweep,
    wide,
)
from benchmarks.race import OURS, race

DOCS = Path(__file__).parents[1] / "docs"
CHARTED = (
    "batch sgd sgd_shuffled minibatch least_squares sparse_ridge polynomial lasso wide_lasso "
    "wide_ridge huber quantile wide_quantile estimator_epochs sparse_epochs default_sgd one_row "
    "stream dask factor_fits factor_predictions factor_epochs sweep"
)


def main() -> int:
    """Print each group as it finishes. The status is 1 if fastgd gave a wrong answer."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"by default all of: {', '.join(GROUPS)}")
    parser.add_argument(
        "--quick", action="store_true", help="the main groups on a tenth of the rows"
    )
    parser.add_argument("--write", action="store_true", help="rewrite the docs' tables and chart")
    options = parser.parse_args()
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"no such group: {', '.join(unknown)}")
    if options.write and (options.quick or options.groups):
        parser.error("--write takes one whole run")
    lines, results, summary = [], {}, ["| Group | Result |", "|---|---|"]

    def say(*texts: str) -> None:
        lines.extend(texts)
        print(*texts, sep="\n", flush=True)

    print(report.machine())
    for name in options.groups or [
        name for name, group in GROUPS.items() if group.quick or not options.quick
    ]:
        group, outcomes, findings = GROUPS[name], results.setdefault(name, []), []
        say("", f"## {group.title}", "", f"`{name}`. {group.make.__doc__}", "")
        for contest in group.make(0.1 if options.quick else 1.0):
            if isinstance(contest, str):
                findings.append(f"- {contest}")
                continue
            outcomes.append(race(contest, *((3, 0.2) if options.quick else (5, 0.7))))
            say(*[report.HEAD] * (len(outcomes) == 1), report.row(outcomes[-1]))
        verdict = report.verdict(outcomes, group.mean, group.least)
        say(
            *[""] * bool(outcomes),
            *findings,
            *[""] * bool(findings and verdict),
            *[verdict] * bool(verdict),
        )
        summary += [f"| {group.title} | {verdict} |"] * bool(verdict)
    if options.write:
        report.replace_section(
            DOCS / "performance.md", "summary", "\n".join([report.machine(), "", *summary])
        )
        report.replace_section(DOCS / "measurements.md", "tables", "\n".join(lines))
        report.chart(
            {GROUPS[name].title: results[name] for name in CHARTED.split()},
            DOCS / "images/speed.png",
        )
    return int(any(OURS in outcome.failed for outcomes in results.values() for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
