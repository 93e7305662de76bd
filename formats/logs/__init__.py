"""From the bytes of logs to parsed blocks.

1. The driver finds the files (`records.finding`), and opens each (`inspection`).
   It reads the first rows (`sample`), guesses the separator and the header
   (`layout`), matches the columns to the recipe (`matching`), and checks the values (`checks`). That gives a `Log`.
2. It cuts each log into pieces that can be read in parallel, and numbers their rows (`pieces`).
3. A task reads one piece (`piece_reader`). Text becomes lines (`lines`) and then columns (`text`, `json_lines`).
   Parquet, ORC and records give columns at once (`tables`, `typed`). The recipe turns columns into a `Block` (`rows`).
"""
