"""Reads files with all their columns, in their own types, for `convert`, `head` and the Spark data sources."""
