"""Coverage guarantees for any MLflow model."""
