"""``SGDRegressor``: steps on a few rows at a time, kept stable and measured against the optimum."""
