"""What models are made of: their input features, shared layers, and what makes Keras's own layers safe on towers."""
