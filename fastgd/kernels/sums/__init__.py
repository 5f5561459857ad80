"""Passes that add something up over the rows."""
