"""`prepare`, which turns logs into dataset versions, and the Spark data sources. Never imports TensorFlow."""
