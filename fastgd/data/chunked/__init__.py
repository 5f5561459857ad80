"""Data that comes as many tables: streams, Parquet and Dask."""
