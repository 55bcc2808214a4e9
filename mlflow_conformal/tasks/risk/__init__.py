"""Decisions with a guaranteed rate."""
