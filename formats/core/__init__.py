"""What every other folder builds on, from the bottom up: errors; columns, compute, terminal; storage; metadata."""
