"""Applies a recipe to what `source` reads: checks the first rows, and turns all rows into `Block`s."""
