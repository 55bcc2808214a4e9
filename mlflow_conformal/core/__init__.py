"""Errors, checks, limits, and the contracts between a predictor and the rest."""
