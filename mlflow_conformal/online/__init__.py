"""Streams of labelled rows, and martingales that test them."""
