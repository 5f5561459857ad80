"""The arguments that only ``SGDRegressor.fit`` has: a starting point, and rows to validate on."""

from typing import Any

import numpy as np

from fastgd.data.cells import blaming, check_finite
from fastgd.data.chunked.blocks import Blocks
from fastgd.data.design.reader import Reader
from fastgd.data.labels import as_text, require_same_target_order
from fastgd.data.memory.containers import as_values
from fastgd.data.memory.order import permutations
from fastgd.data.memory.table import Table
from fastgd.kernels.machine.arrays import Floats


def fill_start(powers: Floats, coef_init: Any, intercept_init: Any) -> None:
    """Write whichever of the two is given into rows like ``coef_``'s, with the intercept last."""
    parts = (
        ("coef_init", coef_init, powers[:, :-1]),
        ("intercept_init", intercept_init, powers[:, -1]),
    )
    for name, given, part in parts:
        if given is not None:
            values = np.atleast_1d(as_values(given, name))
            if values.squeeze().shape != part.squeeze().shape:
                raise ValueError(f"{name} has the shape {values.shape}, but needs {part.shape}.")
            check_finite(values, name)
            part[...] = values.reshape(part.shape)


def read_validation(source: Table | Blocks, X_val: Any, y_val: Any, n_jobs: int | None) -> Table:
    """The user's validation rows, which must be like those of the source."""
    if X_val is None or y_val is None:
        raise ValueError("X_val and y_val must be given together.")
    with blaming("In X_val and y_val"):
        held = Reader.discovering(source.design).table(X_val, y_val, None, n_jobs).require_rows()
        held.check_values()
    require_same_target_order(source.target_labels, held.target_labels)
    renamed = held.labels and source.labels and as_text(held.labels) != as_text(source.labels)
    if renamed or (held.n_features, held.n_targets) != (source.n_features, source.n_targets):
        raise ValueError("X_val and y_val must have the columns of X and y, in their order.")
    return held


def hold_out(source: Table | Blocks, share: float, key: int) -> tuple[Table, Table]:
    """Rows to train on, and a random share of them to validate on. Nothing is copied."""
    if not isinstance(source, Table):
        raise ValueError("early_stopping on a stream or a Dask collection needs X_val and y_val.")
    rows = np.arange(source.n_rows) if source.counted is None else source.counted
    count = int(np.ceil(share * len(rows)))
    if count >= len(rows):
        raise ValueError(f"validation_fraction leaves none of {len(rows)} sample(s) to train on.")
    held = np.zeros(len(rows), bool)
    held[permutations(len(rows), key, 1, count)[0]] = True
    return source.subset(rows[~held]), source.subset(rows[held])
