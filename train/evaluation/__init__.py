"""Measuring runs: one on a stored split, or two on the same logs."""
