"""Time, memory and loss of every guarded case, and the cost of starting up."""

import importlib.util
import sys
import tempfile
from pathlib import Path

# asv imports this folder alone. The checkout must stay off the path, or its fastgd would be timed
# in place of the commit that asv installed.
_spec = importlib.util.spec_from_file_location(
    "benchmarks", Path(__file__).parents[1] / "__init__.py"
)
sys.modules.setdefault("benchmarks", importlib.util.module_from_spec(_spec))

from benchmarks.cases import CASES  # noqa: E402
from benchmarks.race import peak_bytes  # noqa: E402

IMPORT = "import fastgd, numpy"
FIRST_CALL = "fastgd.batch_gradient_descent(numpy.arange(9.0), numpy.arange(9.0))"


class Calls:
    """Each case, once compiled."""

    params = (list(CASES),)
    param_names = ("case",)
    repeat, rounds, timeout = (3, 10, 1.0), 1, 120

    def setup(self, case):
        self.call, self.loss = CASES[case].prepare()
        self.result = self.call()

    def time_call(self, case):
        self.call()

    def track_peak_memory(self, case):
        return peak_bytes(self.call)

    track_peak_memory.unit = "bytes"

    def track_final_loss(self, case):
        return self.loss(self.result)

    track_final_loss.unit = "mean absolute residual"


class Startup:
    """Each in a fresh interpreter."""

    number, repeat, rounds, timeout = 1, 3, 1, 120

    def setup(self):
        self.cache = tempfile.TemporaryDirectory()

    def teardown(self):
        self.cache.cleanup()

    def timeraw_import(self):
        return IMPORT

    def timeraw_cold_compile(self):
        return (
            FIRST_CALL,
            f"import os; os.environ['NUMBA_CACHE_DIR'] = {self.cache.name!r}; {IMPORT}",
        )

    def timeraw_cached_start(self):
        command = f"[sys.executable, '-P', '-c', '{IMPORT}; {FIRST_CALL}']"
        warm = f"import subprocess, sys; subprocess.run({command})"
        return FIRST_CALL, f"{warm}; {IMPORT}"
