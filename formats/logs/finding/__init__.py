"""Step 1: from the paths, globs and Delta or Iceberg tables that a user names to a list of files. See `search`."""
