"""Spark jobs that turn logs into dataset versions. Never imports TensorFlow."""
