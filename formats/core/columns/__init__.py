"""Rows in memory: conversions between Arrow and NumPy (`arrays`), and the encoded `Batch` that models read."""
