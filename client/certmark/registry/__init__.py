"""Gating the versions of an MLflow model registry. It needs the `mlflow` extra."""
