import math

import pytest

from benchmarks import report
from benchmarks.race import OURS, Contest, race
from benchmarks.verdicts import BROKEN, REGRESSED, Side, decide, judge

OLD = Side((1.0, 2.0, 1.0, 5.0, 1.0), peak=10**6, loss=1.0)


def slower(factor):
    return OLD._replace(seconds=tuple(factor * t for t in OLD.seconds))


@pytest.mark.parametrize(
    ("new", "status"),
    [
        (OLD, None),
        (slower(0.5), None),
        (slower(1.1), None),
        (OLD._replace(seconds=(9.0, 2.0, 1.0, 5.0, 9.0)), None),
        (slower(1.3), REGRESSED),
        (OLD._replace(peak=4 * 10**7), REGRESSED),
        (slower(0.5)._replace(loss=1.5), BROKEN),
        (OLD._replace(loss=math.nan), BROKEN),
        (Side(error="ImportError"), BROKEN),
    ],
)
def test_one_measurement(new, status):
    finding = judge(OLD, new)
    assert (finding and finding.status) == status


def scripted(*rounds):
    asked, replies = [], iter(rounds)

    def measure(names):
        asked.append(names)
        reply = next(replies)
        return {name: (OLD, reply.get(name, OLD)) for name in names}

    return measure, asked


def test_a_suspect_is_measured_again_and_may_be_cleared():
    measure, asked = scripted(
        {"a": slower(2), "b": slower(2)}, {"a": slower(2)}, {"a": slower(1.4)}
    )
    findings = decide("abc", list("abc"), measure)
    assert asked == [["a", "b", "c"], ["a", "b"], ["a"]]
    assert findings == {"a": (REGRESSED, "takes 1.40 times as long")}


def test_a_broken_case_needs_no_confirming():
    measure, asked = scripted({"a": Side(error="boom")})
    assert decide("ab", list("ab"), measure) == {"a": (BROKEN, "boom")}
    assert len(asked) == 1


def test_a_renamed_case_has_vanished():
    assert decide(["a"], ["b"], scripted({})[0]) == {"a": (REGRESSED, "has vanished")}


def test_a_new_case_passes_but_a_baseline_that_runs_nothing_does_not():
    unknown = Side(error="AttributeError"), OLD
    assert decide("a", list("ab"), lambda names: {"a": (OLD, OLD), "b": unknown}) == {}
    assert decide("a", ["a"], lambda names: {"a": unknown})["the baseline"].status == BROKEN


def test_a_wrong_answer_is_a_failure_and_has_no_time():
    calls = {OURS: lambda: 1.0, "right": lambda: 1.0, "wrong": lambda: 1.1, "raises": lambda: 1 / 0}
    outcome = race(Contest("case", calls, float), rounds=2)
    assert (outcome.rival, set(outcome.failed), len(outcome.ratios)) == (
        "right",
        {"wrong", "raises"},
        2,
    )
    outcome = race(Contest("case", calls | {OURS: lambda: 2.0}, float), rounds=2)
    assert outcome.ratios == []
    assert "| case | failed: loss 1e+00 too high |" in report.row(outcome)
