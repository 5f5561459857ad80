"""Data that comes as many tables: streams and Dask."""
