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


def warn_of_identifier(levels: Levels, column: Any, least_rows: int) -> None:
    """Warn if most of at least so many rows have a level to themselves."""
    alone, n_rows = np.count_nonzero(levels.counts == 1), int(levels.counts.sum())
    if n_rows >= least_rows and 2 * alone > n_rows:
        warn(
            f"X, column {column!r} looks like an identifier: {alone:,} of {n_rows:,} rows have a "
            "level to themselves. It fits those rows and says nothing of new ones. Leave it out."
        )
