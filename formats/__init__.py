"""What is on disk, and what both engines share. Imports neither Spark nor TensorFlow."""
