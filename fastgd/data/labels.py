"""Column labels, which may be of any type, and how two tables' labels are compared."""

from collections.abc import Sequence
from typing import Any, overload

_LISTED = 5  # names in a message


def _text(label: Any) -> str:
    return str(tuple(map(_text, label))) if isinstance(label, tuple) else str(label)


@overload
def as_text(labels: Sequence[Any]) -> list[str]: ...
@overload
def as_text(labels: None) -> None: ...
def as_text(labels: Sequence[Any] | None) -> list[str] | None:
    """Labels in the form that is compared and stored. Parquet saves the label 0 as "0" too."""
    if labels is None:
        return None
    return [label if type(label) is str else _text(label) for label in labels]


def _listed(heading: str, names: set[str]) -> str:
    shown = sorted(names)[:_LISTED] + ["..."] * (len(names) > _LISTED)
    return "".join([f"{heading}:\n", *(f"- {name}\n" for name in shown)]) if names else ""


def require_same_labels(fitted: list[str], given: list[str]) -> None:
    """Refuse other columns than a fit's, in the words that scikit-learn's checks look for."""
    if given == fitted:
        return
    detail = _listed("Feature names unseen at fit time", set(given) - set(fitted))
    detail += _listed("Feature names seen at fit time, yet now missing", set(fitted) - set(given))
    if not detail:
        j = next(j for j, (old, new) in enumerate(zip(fitted, given, strict=True)) if old != new)
        detail = (
            "Feature names must be in the same order as they were in fit.\n"
            f"Column {j} was {fitted[j]!r}, and is now {given[j]!r}."
        )
    raise ValueError(f"The feature names should match those that were passed during fit.\n{detail}")


def require_same_target_order(fitted: Sequence[Any] | None, given: Sequence[Any] | None) -> None:
    """Refuse a table of targets in which one has moved. New names alone are no error."""
    places = {name: j for j, name in enumerate(as_text(fitted) or [])}
    for j, name in enumerate(as_text(given) or []):
        if places.get(name, j) != j:
            raise ValueError(
                f"The targets must keep their order: {name!r} was column {places[name]} of y, and "
                f"is now column {j}."
            )
