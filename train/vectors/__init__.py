"""What is done with the vectors that word2vec has learned."""
