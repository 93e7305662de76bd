"""The passes of `prepare`: scan, parse, count, number, encode and write. Each runs the same on every engine."""
