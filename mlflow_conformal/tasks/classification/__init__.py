"""Prediction sets and p-values for classes."""
