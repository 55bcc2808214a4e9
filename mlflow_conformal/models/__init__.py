"""Adapters that run an underlying model once for each batch of rows."""
