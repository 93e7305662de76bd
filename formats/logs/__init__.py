"""From the bytes of logs to parsed blocks.

The driver finds and inspects each log (`inspection`, `matching`), and cuts it into pieces (`pieces`). A task reads a
piece alone: bytes become lines (`lines`), lines become columns (`text`), and columns become a `Block` (`rows`).
"""
