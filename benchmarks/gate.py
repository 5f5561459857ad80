"""Fail if the working tree is slower than the commit in benchmarks/baseline.txt.

Run it as ``python -m benchmarks.gate``. The status is 0 for a pass, 1 for a regression and 2 for a
broken build.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from benchmarks.verdicts import BROKEN, PASSED, Side, decide, slowdown

ROOT = Path(__file__).parents[1]
STORE = ROOT / ".gate"
PAIRS = 15


class Worker:
    """A process that runs one tree's cases on one tree's fastgd, with its own compile cache."""

    def __init__(self, stack: contextlib.ExitStack, package: Path, cases: Path) -> None:
        cache = STORE / ("cache" if package == ROOT else f"{package.name}-cache")
        command = [
            sys.executable,
            "-P",
            str(ROOT / "benchmarks/gate_worker.py"),
            str(package),
            str(cases),
        ]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        environment = {**os.environ, "NUMBA_CACHE_DIR": str(cache)}
        self.process = stack.enter_context(subprocess.Popen(command, env=environment, **pipes))

    def send(self, *request: str) -> None:
        with contextlib.suppress(BrokenPipeError):  # ``receive`` reports it
            os.write(self.process.stdin.fileno(), f"{json.dumps(request)}\n".encode())

    def receive(self) -> dict:
        return json.loads(self.process.stdout.readline() or '{"error": "the process died"}')

    def ask(self, *request: str) -> dict:
        self.send(*request)
        return self.receive()


def export(revision: str) -> Path:
    """The files of a commit, unpacked once."""

    def git(*arguments: str) -> str:
        return subprocess.run(
            ["git", *arguments], cwd=ROOT, check=True, capture_output=True, text=True
        ).stdout

    tree = STORE / git("rev-parse", "--verify", f"{revision}^{{commit}}").strip()
    if not tree.exists():
        STORE.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=STORE) as folder:
            git("archive", "-o", f"{folder}/tree.tar", tree.name, "fastgd", "benchmarks")
            with tarfile.open(f"{folder}/tree.tar") as archive:
                archive.extractall(f"{folder}/tree", filter="data")
            Path(folder, "tree").rename(tree)
    return tree


def measure(baseline: Path, names: list[str]) -> dict[str, tuple[Side, Side]]:
    """Time the working tree's cases on both trees, taking turns."""
    sides = {}
    with contextlib.ExitStack() as stack:
        workers = [Worker(stack, package, ROOT) for package in (baseline, ROOT)]
        for name in names:
            for worker in workers:  # both compile at once, and neither is being timed
                worker.send("prepare", name)
            facts, times = [worker.receive() for worker in workers], ([], [])
            for turn in range(PAIRS):
                for k in (0, 1) if turn % 2 else (1, 0):
                    if not any("error" in fact for fact in facts):
                        reply = workers[k].ask("time")
                        times[k].append(reply.pop("seconds", 0.0))
                        facts[k] |= reply
            old, new = sides[name] = tuple(
                Side(tuple(t), **f) for t, f in zip(times, facts, strict=True)
            )
            if old.error or new.error:
                print(f"{name:<28}{new.error or f'not compared; at the baseline, {old.error}'}")
            else:
                print(
                    f"{name:<28}{min(new.seconds) * 1e3:8.2f} ms {slowdown(old, new):6.2f}x "
                    f"{new.peak / 1e6:7.1f} MB",
                    flush=True,
                )
    print()
    return sides


def main() -> int:
    """Print each case's time as a multiple of the baseline's, and then the verdict."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--baseline", default=(ROOT / "benchmarks/baseline.txt").read_text().strip()
    )
    revision = parser.parse_args().baseline
    try:
        baseline = export(revision)
    except subprocess.CalledProcessError as error:
        print(
            f"BROKEN: cannot read the baseline {revision}. Is this a shallow clone?\n{error.stderr}"
        )
        return BROKEN
    with contextlib.ExitStack() as stack:
        workers = [Worker(stack, tree, tree) for tree in (baseline, ROOT)]
        old, new = (worker.ask("list") for worker in workers)
    for name, reply in ("the baseline", old), ("the working tree", new):
        if "error" in reply:
            print(f"BROKEN: {name} cannot be imported: {reply['error']}")
            return BROKEN
    findings = decide(old["names"], new["names"], lambda names: measure(baseline, names))
    for name, finding in findings.items():
        print(f"{'BROKEN' if finding.status == BROKEN else 'REGRESSION'}: {name}: {finding.text}")
    if not findings:
        print(f"The gate is open: nothing is slower than at {baseline.name[:10]}.")
    return max((finding.status for finding in findings.values()), default=PASSED)


if __name__ == "__main__":
    sys.exit(main())
