"""The package's own learners, on plain arrays. They are quick to fit and store no rows."""
