"""Checks of what a guarantee rests on: unseen rows and exchangeable rows."""
