"""``scan``: chunks for a stream, from files, Arrow datasets and Polars lazy frames."""
