"""Fitted functions with one value a row: difficulty, categories, weights, quantile bands."""
