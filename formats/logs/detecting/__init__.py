"""Step 4: decodes a log's first rows to find its separator, its header, and which column has which name."""
