"""The saved format: a manifest, arrays, and the user's own objects."""
