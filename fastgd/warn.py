"""Warnings that point at the user's own line."""

import inspect
import warnings

# A call reaches fastgd through any number of frames of these: wrappers, pipelines and searches.
_INTERMEDIARIES = {"fastgd", "sklearn", "joblib", "contextlib"}


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn on behalf of the nearest caller outside fastgd and scikit-learn."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_back is not None:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _INTERMEDIARIES:
            break
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
