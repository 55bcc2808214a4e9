"""The files of an MLflow model on this machine, and the code that it ships."""
