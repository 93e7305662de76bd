"""Settings and descriptions: checked TOML and JSON (`documents`), their digests, and a version's `Schema`."""
