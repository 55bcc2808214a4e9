"""The MLflow flavour: saving, loading, the signature and serving."""
