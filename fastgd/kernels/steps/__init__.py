"""Stochastic steps, and the order in which they meet the rows."""
