"""Nonconformity scores: stateless functions of a model's output and a candidate target."""
