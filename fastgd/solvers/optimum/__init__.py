"""``GDRegressor``: preconditioned, accelerated descent that ends at the optimum."""
