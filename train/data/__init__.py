"""Which rows are trained on, in which order, and what fields they have."""
