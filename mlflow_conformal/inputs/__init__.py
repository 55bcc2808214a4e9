"""Input rows in any form: their columns, their source, and their fingerprints."""
