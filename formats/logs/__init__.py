"""Reads logs. Every command reads through `source`, which knows no recipe, so all of them read a file alike.

The source works in five steps, each a folder that imports only those before it:

1. `finding` lists the files.
2. `opening` identifies and unpacks a file, and splits text into lines.
3. `decoding` makes Arrow columns of lines or of a typed file, and sets bad rows aside.
4. `detecting` decodes the first rows to find the separator, the header and the columns. The result is a `Log`.
5. `reading` cuts a `Log` into pieces, and gives each piece's rows as named columns.

Three folders build on it: `applying` applies a recipe, `converting` keeps all columns, and `draft` guesses a recipe.
"""
