"""Looking after a store: what `ctrmill versions` does. Nothing here needs Java."""
