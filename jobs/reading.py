"""The flags of every command that reads logs. Each is a field of `formats.logs.log.Reading`, under the same name."""

from typing import Annotated, Literal

from ctrmill.jobs.flags import Flag, Locations

Logs = Annotated[Locations, Flag("Delimited text or Parquet: files, folders, globs or URIs.")]
Separator = Annotated[str | None, Flag("What separates columns: one character, or 'tab'. Found by default.", "CHAR")]
Header = Annotated[Literal["yes", "no"] | None, Flag("Whether the first row holds names. Found by default.")]
Quotes = Annotated[
    Literal["yes", "no", "backslash"] | None,
    Flag('Whether " encloses values; by default, not between tabs. backslash reads \\" inside them, as Spark writes.'),
]
Columns = Annotated[str | None, Flag("Name the columns in order, as in label,_,I1..I13; _ skips one.", "NAMES")]
SkipColumns = Annotated[int, Flag("Ignore the first N columns of every row.", "N")]
PadRows = Annotated[bool, Flag("Read the cells that a short row lacks at its end as missing.")]
Decimal = Annotated[Literal["point", "comma"] | None, Flag("The decimal mark. The other one may group thousands.")]
Encoding = Annotated[str | None, Flag("The text's encoding, such as cp1252 or utf-16, if not UTF-8.", "NAME")]
Unlabelled = Annotated[bool, Flag("Read no labels: the logs need have none.")]
