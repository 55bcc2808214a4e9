"""An MLflow model that follows an alias, and the loop from its answers to a renewed version."""
