"""The contract of a predictor, and the calibration that the conformal tasks share."""
