"""Input checks and the mathematics of ranking scores."""
