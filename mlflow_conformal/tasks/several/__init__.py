"""Regression with several targets, or horizons, which are covered all at once."""
