"""The progress bar behind ``verbose``."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

Report = Callable[[float, float], None]


@functools.cache
def _bar_class() -> Any:
    from tqdm.auto import tqdm

    # tqdm's own lock is a multiprocessing one, and making it fixes the host's start method.
    return type("Bar", (tqdm,), {"_lock": threading.RLock(), "monitor_interval": 0})


def progress_bar(verbose: bool | int, total: int) -> contextlib.AbstractContextManager[Report]:
    """Give a function of (epochs done, loss). Epochs may be fractions, within a long one."""
    return _shown(total) if verbose else contextlib.nullcontext(lambda done, loss: None)


@contextlib.contextmanager
def _shown(total: int) -> Iterator[Report]:
    layout = "epoch {n:.4g}/{total} |{bar}| {elapsed} gone, at most {remaining} left{postfix}"
    with _bar_class()(total=total, bar_format=layout, miniters=0) as bar:

        def report(done: float, loss: float) -> None:
            if loss == loss:
                bar.set_postfix_str(f"loss {loss:.6g}", refresh=False)
            bar.update(min(done, total) - bar.n)

        yield report
        bar.total = round(bar.n)  # a run that stops early has finished, not stalled
