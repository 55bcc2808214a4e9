"""The mathematics of ranking a score among calibration scores."""
