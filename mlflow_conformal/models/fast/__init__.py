"""Faster ways to a model's own answers. Each is checked against the model before it is used."""
