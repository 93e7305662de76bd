"""From what a user names to the files to read. Every command finds its input here, and no recipe is involved.

- `search` expands paths, folders and globs, and applies --where.
- `delta` and `iceberg` turn a table's current snapshot into `TableFile`s (`table_file`), which Arrow alone can read.
- `twins` leaves out a file whose content was given already.
"""
