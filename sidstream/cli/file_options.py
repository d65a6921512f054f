"""Options of the commands that read embeddings, interactions or SIDs from a file."""

from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any

import click

from sidstream.cli.common import escape_unprintable, existing_path
lazy from sidstream.files.sid_table import SidTable, read_sids

type Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def single_option(name: str, *, group: str | None = None, **attributes: Any) -> Decorator:
    """Return an option that rejects repetition, where click would silently keep the last value.

    With `group`, the value goes into the dict `context.meta[group]` and is not passed to the command.
    """

    def validate_value(context: click.Context, parameter: click.Parameter, values: tuple[Any, ...]) -> Any:
        if len(values) > 1:
            raise click.UsageError(f"{name} was given {len(values)} times, but takes one value")
        if values and group:
            context.meta.setdefault(group, {})[parameter.name] = values[0]
        return values[0] if values else None

    return click.option(name, multiple=True, callback=validate_value, expose_value=not group, **attributes)


def _combine_options(*options: Decorator) -> Decorator:
    return lambda command: reduce(lambda result, option: option(result), reversed(options), command)


def interactions_options(purpose: str) -> Decorator:
    """Add the argument `interactions`, and options that `current_settings` applies to the section `build`."""

    def create_option(name: str, metavar: str, description: str) -> Decorator:
        return single_option(name, group="interactions", metavar=metavar, help=description)

    return _combine_options(
        single_option("--interactions", type=existing_path, help=f"A file of users' interactions. {purpose}"),
        create_option(
            "--interactions-format",
            "FORMAT",
            "For interactions with no header: sequences (a user's item ids on each line), user-sequences "
            "(a user id and then item ids, or a JSON object of lists), or names such as user,item,rating,timestamp.",
        ),
        create_option("--user-column", "NAME", "The interactions' column of user ids."),
        create_option("--item-column", "NAME", "Their column of item ids."),
        create_option("--time-column", "NAME,...", "Their columns to sort by, or none for the row order."),
        create_option("--time-format", "FORMAT", "The strptime format of times, such as '%d/%m/%Y %H:%M'."),
        create_option("--history-column", "NAME", "Their column of lists of earlier items, or none."),
        create_option("--anonymous-users", "ID,...", "User ids that mean no user, such as NA, or '' for none."),
        single_option(
            "--skip-missing-times", group="interactions", is_flag=True, help="Skip interactions with no time."
        ),
    )


build_interactions_options = interactions_options("Co-occurring items get similar SIDs.")

# The keyword arguments `ids`, `id_column` and `embedding_column` of `read_embeddings`.
embedding_options = _combine_options(
    single_option(
        "--ids",
        type=existing_path,
        help="File of item ids in row order: one per line, a list, or a table with an id column.",
    ),
    single_option("--id-column", metavar="NAME", help="The column of item ids, if it cannot be inferred."),
    single_option(
        "--embedding-column",
        metavar="NAME",
        help="The column of vectors, or 'dim_*' for one column per dimension.",
    ),
)

# `read_sid_file` applies these.
sid_options = _combine_options(
    single_option(
        "--sid-column",
        group="sids",
        metavar="NAME,...",
        help="In a table of SIDs: their column, or the levels' columns, such as 'code_*,dedup'.",
    ),
    single_option("--sid-id-column", group="sids", metavar="NAME", help="That table's column of item ids."),
)


def read_sid_file(path: Path) -> SidTable:
    """Read SIDs with the current command's `sid_options`, and print the selected columns."""
    options = click.get_current_context().meta.get("sids", {})
    return read_sids(path, print_stderr, sid_column=options.get("sid_column"), id_column=options.get("sid_id_column"))


def print_stderr(line: str) -> None:
    """Print to standard error, so that `--json` output stays JSON."""
    click.echo(escape_unprintable(line), err=True)
