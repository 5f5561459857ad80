"""What a descent by epochs returns, or raises."""

from dataclasses import dataclass

from fastgd.kernels.machine.arrays import Floats


@dataclass(frozen=True)
class DescentResult:
    """What a run of gradient descent found.

    Attributes
    ----------
    theta : ndarray of shape (d + 1,)
        The intercept, then a coefficient for each column, in the columns' own units.
    cost_history : ndarray of shape (n_iter,)
        Entry k is the mean cost of the rows as epoch k + 1 met them. For the batch method that is
        exactly J after k epochs.
    n_iter : int
        The epochs that ran.
    converged : bool
        Whether ``tol`` ended the run. Without a ``tol`` it is False.
    learning_rate : float
        The rate that was used.
    path : ndarray of shape (n_iter + 1, d + 1) or None
        With ``record_path``, theta at the start and after each epoch.
    """

    theta: Floats
    cost_history: Floats
    n_iter: int
    converged: bool
    learning_rate: float
    path: Floats | None = None


class DivergenceError(ValueError):
    """The learning rate is too large, and the cost is growing.

    Attributes
    ----------
    result : DescentResult
        The run up to the epoch at which that was found.
    """

    def __init__(self, message: str, result: DescentResult | None = None) -> None:
        super().__init__(message)
        self.result = result
