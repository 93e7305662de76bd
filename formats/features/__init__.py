"""From parsed rows to a model's inputs: the recipe, its transforms, the vocabulary and the encoder."""
