"""Metrics, tests of validity, reports, the gate and plots."""
