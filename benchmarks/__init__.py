"""Workloads, and the harnesses that time them. See docs/benchmarks.md."""
