"""Embedding tables: where their rows are kept, and how they are looked up and updated."""
