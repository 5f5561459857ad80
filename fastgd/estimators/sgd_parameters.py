"""The parameters of ``SGDRegressor``, and their translation into a solver's settings."""

from typing import Any

import numpy as np

from fastgd import parameters
from fastgd.estimators.base import LinearModel
from fastgd.solvers.stochastic.settings import Settings

_SCHEDULES = ["invscaling", "constant", "optimal", "adaptive", "pa1", "pa2"]


class SGDParameters(LinearModel):
    """The constructor, and the checks on what it was given."""

    def __init__(
        self,
        loss: str = "squared_error",
        *,
        epsilon: float | str = "auto",
        quantile: float = 0.5,
        penalty: str | None = "l2",
        alpha: float = 0.0,
        l1_ratio: float = 0.15,
        degree: int = 1,
        interaction_only: bool = False,
        fit_intercept: bool = True,
        categorical_features: Any = "from_dtype",
        drop_first: bool = False,
        handle_unknown: str = "warn",
        missing: str = "raise",
        max_iter: int = 1000,
        tol: float | str | None = "auto",
        shuffle: bool = True,
        learning_rate: str = "invscaling",
        eta0: float | str = "auto",
        power_t: float = 0.25,
        average: bool | int | str = "auto",
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        n_iter_no_change: int = 5,
        batch_size: int = 1,
        momentum: float = 0.0,
        nesterov: bool = False,
        standardize: bool = True,
        warm_start: bool = False,
        n_jobs: int | None = -1,
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        self.loss = loss
        self.epsilon = epsilon
        self.quantile = quantile
        self.penalty = penalty
        self.alpha = alpha
        self.l1_ratio = l1_ratio
        self.degree = degree
        self.interaction_only = interaction_only
        self.fit_intercept = fit_intercept
        self.categorical_features = categorical_features
        self.drop_first = drop_first
        self.handle_unknown = handle_unknown
        self.missing = missing
        self.max_iter = max_iter
        self.tol = tol
        self.shuffle = shuffle
        self.learning_rate = learning_rate
        self.eta0 = eta0
        self.power_t = power_t
        self.average = average
        self.early_stopping = early_stopping
        self.validation_fraction = validation_fraction
        self.n_iter_no_change = n_iter_no_change
        self.batch_size = batch_size
        self.momentum = momentum
        self.nesterov = nesterov
        self.standardize = standardize
        self.warm_start = warm_start
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    def _settings(self) -> Settings:
        objective = self._objective()
        parameters.check_number("tol", self.tol, "[0, inf)", also=["auto", None])
        parameters.check_choice("learning_rate", self.learning_rate, _SCHEDULES)
        parameters.check_number("eta0", self.eta0, "(0, inf)", also=["auto"])
        parameters.check_number("power_t", self.power_t, "[0, 10]")
        average = int(self.average) if isinstance(self.average, np.bool_) else self.average
        parameters.check_integer("average", average, 0, also=["auto"])
        parameters.check_number("validation_fraction", self.validation_fraction, "(0, 1)")
        parameters.check_integer("n_iter_no_change", self.n_iter_no_change, 1)
        parameters.check_integer("batch_size", self.batch_size, 1)
        parameters.check_number("momentum", self.momentum, "[0, 1)")
        for name in "shuffle", "early_stopping", "nesterov", "standardize":
            parameters.check_flag(name, getattr(self, name))
        if self.learning_rate == "optimal" and self.alpha == 0:
            raise ValueError('learning_rate="optimal" divides by alpha, so alpha must be above 0.')
        if self.learning_rate in ("pa1", "pa2") and (
            self.loss != "epsilon_insensitive" or self.batch_size > 1 or self.momentum
        ):
            raise ValueError(
                f'learning_rate={self.learning_rate!r} needs loss="epsilon_insensitive", '
                "batch_size=1 and momentum=0."
            )
        return Settings(
            objective=objective,
            schedule=self.learning_rate,
            eta0=None if isinstance(self.eta0, str) else float(self.eta0),
            power_t=float(self.power_t),
            alpha=float(self.alpha),
            average=None if isinstance(average, str) else int(average),
            batch_size=int(self.batch_size),
            momentum=float(self.momentum),
            nesterov=bool(self.nesterov),
            standardize=bool(self.standardize),
            shuffle=bool(self.shuffle),
        )
