"""Factors that are more likely to be mistakes: numbers stored as text, and identifiers."""

import re
from typing import Any

import numpy as np

from fastgd.data.design.levels import Levels
from fastgd.warn import warn

# A number as people and spreadsheets write one: 3.5, 1,250, 1 250,5, 1e-3, $12, (40) or 7%.
_NUMBER = re.compile(r"[-+\u2212(<>$€£¥\s]*[.,]?\d[\d.,'\s]*(e[-+]?\d+)?[%)$€£¥\s]*", re.IGNORECASE)
_NO_VALUE = {"", "-", "--", ".", "?", "na", "n/a", "n.a.", "#n/a", "nan", "none", "null"}
_EXAMINED_LEVELS = 1000
_MANY_NUMBERS = 10  # distinct ones, which outvote a word such as "unknown" that fills most rows


def refuse_numbers_as_text(levels: Levels, column: Any) -> None:
    """Raise if most of the rows, or most of many levels, are numbers."""
    step = 1 + len(levels.values) // _EXAMINED_LEVELS
    texts = [str(value).strip() for value in levels.values[::step].tolist()]
    counts = levels.counts[: len(levels.values) : step]
    is_number = np.array([_NUMBER.fullmatch(text) is not None for text in texts], bool)
    is_word = ~is_number & np.array([text.lower() not in _NO_VALUE for text in texts], bool)
    by_rows = counts[is_number].sum() > counts[is_word].sum()
    if by_rows or is_number.sum() > max(is_word.sum(), _MANY_NUMBERS):
        examples = [texts[k] for chosen in (is_number, ~is_number) for k in chosen.nonzero()[0][:2]]
        raise ValueError(
            f"X, column {column!r} holds text that is mostly numbers, such as {examples}. Convert "
            "it to numbers, or name it in categorical_features if they are labels."
        )


def refuse_number_and_its_text(levels: Levels, column: Any) -> None:
    """Raise if a value is there both as itself and as text, as when a reader guesses by chunks."""
    values = levels.values.tolist() if levels.values.dtype == object else []
    if len(set(map(type, values))) < 2:
        return
    others = {str(value) for value in values if not isinstance(value, str)}
    for text in (value for value in values if isinstance(value, str)):
        if {text, text.strip().lstrip("0"), text.removesuffix(".0")} & others:
            raise ValueError(
                f"X, column {column!r} holds {text!r} both as text and as a value of another type. "
                "Give the column one type in every chunk, such as by dtype=str when reading it."
            )


def warn_of_identifier(levels: Levels, column: Any, least_rows: int) -> None:
    """Warn if most of at least so many rows have a level to themselves."""
    alone, n_rows = np.count_nonzero(levels.counts == 1), int(levels.counts.sum())
    if n_rows >= least_rows and 2 * alone > n_rows:
        warn(
            f"X, column {column!r} looks like an identifier: {alone:,} of {n_rows:,} rows have a "
            "level to themselves. It fits those rows and says nothing of new ones. Leave it out."
        )
