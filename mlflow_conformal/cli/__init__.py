"""The mlflow-conformal command."""
