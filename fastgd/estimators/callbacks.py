"""Passes a fit's progress to the progress bar and to scikit-learn's callbacks.

The callbacks are experimental, and new in scikit-learn 1.9. No other module touches them, and
where they cannot be imported the estimators have no ``set_callbacks``.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

from fastgd.progress import progress_bar

__all__ = ["CallbackSupportMixin", "Watcher", "watched", "with_callbacks"]

try:
    from sklearn.callback import CallbackSupportMixin, with_callbacks
except ImportError:

    class CallbackSupportMixin:  # type: ignore[no-redef]
        """Adds nothing."""

    def with_callbacks(fit: Callable[..., Any]) -> Callable[..., Any]:
        """The method as it is."""
        return fit


class Watcher:
    """Follows one fit. ``context`` is scikit-learn's, or None if there are no callbacks."""

    def __init__(self, report: Any, context: Any, arguments: dict[str, Any]) -> None:
        self.report, self.context, self.arguments = report, context, arguments
        self.done, self.loss = 0, math.nan

    def within_pass(self, share: float) -> None:
        """Part of a pass over a stream is done."""
        self.report(self.done + share, self.loss)

    def after_pass(self, loss: float, attributes: Callable[[], dict[str, Any]]) -> bool:
        """A pass is done. Return whether a callback asks to stop."""
        self.done, self.loss = self.done + 1, loss
        self.report(self.done, loss)
        if self.context is None:
            return False
        task = self.context.subcontext(task_name="iteration")
        task.call_on_fit_task_begin(**self.arguments)
        stop = task.call_on_fit_task_end(**self.arguments, reconstruction_attributes=attributes)
        return bool(stop)


@contextlib.contextmanager
def watched(estimator: Any, X: Any = None, y: Any = None, weights: Any = None) -> Iterator[Watcher]:
    """Watch a fit. If a callback fails, even the last, the estimator is left as it was."""
    with progress_bar(estimator.verbose, estimator.max_iter) as report:
        if not getattr(estimator, "_skl_callbacks", None):
            yield Watcher(report, None, {})
            return
        context = estimator._init_callback_context(max_subtasks=estimator.max_iter)
        metadata = {} if weights is None else {"sample_weight": weights}
        before = vars(estimator)
        arguments = {"estimator": estimator, "X": X, "y": y, "metadata": metadata}
        try:
            context.call_on_fit_task_begin(**arguments)
            yield Watcher(report, context, arguments)
            context.call_on_fit_task_end(**arguments, reconstruction_attributes={})
        except BaseException:
            estimator.__dict__ = before
            raise
