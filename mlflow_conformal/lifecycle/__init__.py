"""Tracking, comparison, promotion, monitoring and recalibration in MLflow."""
