"""The flags of every command that reads logs."""

from typing import Annotated, Any, Literal, TypedDict

from ctrmill.jobs.flags import Flag

# `Any` stands for locations or a frame, whose class cannot be named without loading its library.
Logs = Annotated[
    Any,
    Flag(
        "Files, folders or globs of text, JSON Lines, Parquet, ORC or records; or Delta or Iceberg tables.",
        shell=list[str],
    ),
]
Where = Annotated[str | None, Flag("Read only the partitions that meet this, as in day>=2024-01-31.", "CONDITION")]


class Flags(TypedDict, total=False):
    """Each is a field of `formats.logs.opening.log.Reading`, which has its default."""

    separator: Annotated[str | None, Flag("What separates columns: one character, or 'tab'. Found by default.", "CHAR")]
    header: Annotated[Literal["yes", "no"] | None, Flag("Whether the first row holds names. Found by default.")]
    quotes: Annotated[
        Literal["yes", "no", "backslash"] | None,
        Flag('Whether " encloses values; by default, not between tabs. backslash reads \\" in them, as Spark writes.'),
    ]
    columns: Annotated[str | None, Flag("Name the columns in order, as in label,_,I1..I13; _ skips one.", "NAMES")]
    skip_columns: Annotated[int, Flag("Ignore the first N columns of every row.", "N")]
    pad_rows: Annotated[bool, Flag("Read the cells that a short row lacks at its end as missing.")]
    decimal: Annotated[Literal["point", "comma"] | None, Flag("The decimal mark. The other one may group thousands.")]
    encoding: Annotated[str | None, Flag("The text's encoding, such as cp1252 or utf-16, if not UTF-8.", "NAME")]
    where: Where
