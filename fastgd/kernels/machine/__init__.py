"""Compiling, vectors, memory and threads. Nothing here knows of regression."""
