"""Intervals and predictive distributions for a numeric target."""
