"""What a pickle holds: dictionaries, arrays and numbers, under a format version.

No class of fastgd but the estimator's own is named in it, so the code can be rearranged freely.
The field names of the records below are the format: changing one needs a new version and a step
in ``from_state`` that brings older states up to date.
"""

import ast
import dataclasses
import math
from typing import Any

import numpy as np
from scipy import sparse

from fastgd.data.coded_moments import CodedMoments, LevelSums
from fastgd.data.design.design import Design
from fastgd.data.design.levels import Levels
from fastgd.data.moments import Moments
from fastgd.data.polynomial import Basis
from fastgd.solvers.model import Model
from fastgd.solvers.stochastic.learner import Learner

FORMAT = 2
_RECORDS: dict[str, Any] = {
    "basis": Basis,
    "coded_moments": CodedMoments,
    "design": Design,
    "learner": Learner,
    "level_sums": LevelSums,
    "levels": Levels,
    "model": Model,
    "moments": Moments,
}
_KINDS = {record: kind for kind, record in _RECORDS.items()}


def _encode(value: Any) -> Any:
    if (kind := _KINDS.get(type(value))) is not None:
        names = getattr(value, "_fields", None) or [f.name for f in dataclasses.fields(value)]
        return {"kind": kind, **{name: _encode_field(getattr(value, name)) for name in names}}
    return value.copy() if isinstance(value, np.ndarray) else value


def _encode_field(value: Any) -> Any:
    if sparse.issparse(value):
        cells = value.tocoo()
        return {"kind": "sparse", "cells": (cells.data, cells.coords), "shape": cells.shape}
    return list(map(_encode_field, value)) if isinstance(value, list) else _encode(value)


def _decode(value: Any) -> Any:
    if isinstance(value, dict) and value.get("kind") in _RECORDS:
        fields = {name: _decode_field(item) for name, item in value.items() if name != "kind"}
        return _RECORDS[value["kind"]](**fields)
    # A copy, since joblib may hand over read-only memory maps.
    return np.array(value) if isinstance(value, np.ndarray) else value


def _decode_field(value: Any) -> Any:
    if isinstance(value, dict) and value["kind"] == "sparse":
        return sparse.csr_array(value["cells"], value["shape"])
    return list(map(_decode_field, value)) if isinstance(value, list) else _decode(value)


def to_state(attributes: dict[str, Any]) -> dict[str, Any]:
    """An estimator's attributes as plain data."""
    return {"_format": FORMAT, **{name: _encode(value) for name, value in attributes.items()}}


def _from_format_1(state: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had no ``optimality_gap_`` and no designs, and held its settings as text.

    Its moments lack ``precision`` and ``steady``, whose defaults say what it assumed. Its running
    statistics lack their last row, the kurtosis, which cannot be recovered.
    """
    state = state | {
        "categorical_features": "from_dtype",
        "drop_first": False,
        "handle_unknown": "warn",
        "missing": "raise",
    }
    if "_model" in state:
        state["n_dropped_"] = 0
    if "_lineage" in state:
        # The text is "(Objective(loss='huber', ...), average, momentum, standardize, guarded)".
        text: Any = ast.parse(state.pop("_lineage"), mode="eval").body
        objective, *others = text.elts
        fields = {field.arg: field.value for field in objective.keywords}
        fields |= zip(["average", "momentum", "standardize", "guarded"], others, strict=True)
        state["_settings_fingerprint"] = {name: ast.literal_eval(fields[name]) for name in fields}
        running = state["_learner"]["running"]
        running = np.vstack([running, np.full(running.shape[1], math.nan)])
        state["_learner"] = state["_learner"] | {"running": running}
    elif "converged_" in state:
        shape = np.shape(state["intercept_"])
        state["optimality_gap_"] = np.full(shape, math.nan) if shape else math.nan
    return state | {"_format": 2}


def from_state(state: dict[str, Any]) -> dict[str, Any]:
    """The attributes that ``to_state`` stored, in this format or an earlier one."""
    if state.get("_format") == 1:
        state = _from_format_1(state)
    if state.get("_format") != FORMAT:
        raise ValueError(
            f"This estimator was stored in format {state.get('_format')}, and this version of "
            f"fastgd reads formats up to {FORMAT}. Upgrade fastgd."
        )
    return {name: _decode(value) for name, value in state.items() if name != "_format"}
