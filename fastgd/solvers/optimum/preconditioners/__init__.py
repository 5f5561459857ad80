"""Approximations to the Hessian, which turn a gradient into a step and into a bound on the gap."""
