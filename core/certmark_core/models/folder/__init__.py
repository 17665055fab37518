"""Hugging Face folders, built by the installed `transformers` or timm and never by their own code."""
