"""Whole jobs, from a folder to a run. The public API is made of these."""
