"""Whatever the user holds, checked once and offered to the solvers as a few sums over rows."""
