"""What a model predicts: each task's label, loss and metrics."""
