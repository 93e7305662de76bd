"""What training leaves on disk: the run's folder, its checkpoints, and warm starts from them."""
