"""Hugging Face folders, built by the installed `transformers` or timm, never by their own code."""
