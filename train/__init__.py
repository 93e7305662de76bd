"""The TensorFlow trainer and what is built on its runs. Never imports Spark."""
