"""Using a trained run: loading it, scoring rows, `predict` and the export."""
