"""Backbones, heads, embedding, and the saved model."""
