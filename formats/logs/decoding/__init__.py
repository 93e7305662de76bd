"""Step 3: from lines of text or JSON, or a typed file's batches, to Arrow columns. Bad rows are set aside."""
