"""How `embed` trains."""
