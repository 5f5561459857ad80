"""The scikit-learn estimators: they check arguments, call a solver and name its results."""
