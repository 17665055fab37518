"""How `train_robust` trains."""
