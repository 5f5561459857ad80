"""Answers the gate's requests. Its arguments are the trees that hold fastgd and the cases."""

import importlib
import json
import sys


def load(name: str, tree: str):
    """Import a package from a given tree, whatever else is installed."""
    sys.path.insert(0, tree)
    try:
        return importlib.import_module(name)
    finally:
        sys.path.remove(tree)


def main() -> None:
    """Serve until the gate closes the pipe."""
    for line in sys.stdin:
        verb, *names = json.loads(line)
        try:
            load("fastgd", sys.argv[1])
            cases, race = (load(f"benchmarks.{name}", sys.argv[2]) for name in ("cases", "race"))
            if verb == "list":
                reply = {"names": list(cases.CASES)}
            elif verb == "prepare":
                call, loss = cases.CASES[names[0]].prepare()
                reply = {"loss": loss(call()), "peak": race.peak_bytes(call)}
            else:
                call()  # the other process has just filled the caches with its own data
                reply = {"seconds": race.time_per_call(call)}
        except Exception as error:
            reply = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    main()
