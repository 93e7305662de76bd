"""What every other folder builds on: errors, schemas, batches, files, stored documents and the terminal."""
