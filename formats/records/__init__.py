"""Rows on disk: a codec for each format, the parts of a version, other writers' files, and conversion."""
