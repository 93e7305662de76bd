"""`rank` and `slim`: scoring how much a model needs each field, and removing those that it needs least."""
