"""``python -m mlflow_conformal``."""

from mlflow_conformal.cli.main import main

main(prog_name="mlflow-conformal")
