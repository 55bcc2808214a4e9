"""Read tables as people save them, and write answers safely."""
