"""`dead-letters`: inspect or replay the dead-letter queue."""

from collections import Counter, deque
from contextlib import closing
from typing import Any

import click

from sidstream.cli.common import (
    config_option,
    format_table,
    json_option,
    load_command_settings,
    open_command_backends,
    print_json,
)
from sidstream.cli.versions import format_age
from sidstream.serde.dead_letters import Reason
lazy from sidstream.admin.dead_letters import DeadLetter, read_dead_letters, resend_dead_letters
lazy from sidstream.kafka import open_broker
lazy from sidstream.runtime.input_format import create_input_format
lazy from sidstream.serde.decoder import Decoder

_SKIP_REASONS = {
    "still_invalid": "that the index would reject again; fix them at their source, or use --to-index",
    "superseded": "whose item has a newer event",
    "truncated": "that were truncated",
}


@click.command("dead-letters")
@click.option("--reason", type=click.Choice([reason.value for reason in Reason]), help="Filter by rejection reason.")
@click.option("--since", type=click.IntRange(min=0), default=0, metavar="OFFSET", help="First offset to read.")
@click.option("--limit", type=click.IntRange(min=0), default=10, show_default=True, help="Latest records to list.")
@click.option("--resend", is_flag=True, help="Resend the original records that are now valid.")
@click.option("--to-index", metavar="NAME", help="With --resend: send them to another index on the same servers.")
@json_option
@config_option
def dead_letters(reason: str | None, since: int, limit: int, resend: bool, to_index: str | None, as_json: bool) -> None:
    """Count and list rejected input events by reason, or resend them."""
    if to_index is not None and not resend:
        raise click.UsageError("--to-index needs --resend")
    if resend:
        _resend_dead_letters(reason, since, to_index, as_json)
    else:
        _list_dead_letters(reason, since, limit, as_json)


def _resend_dead_letters(reason: str | None, since: int, to_index: str | None, as_json: bool) -> None:
    with open_command_backends() as backends:
        records = read_dead_letters(backends.broker, backends.settings, reason, since)
        counts = resend_dead_letters(backends, records, to_index)
    if as_json:
        print_json(counts)
        return
    click.echo(f"Sent {counts['sent']:,} again.")
    for kind, description in _SKIP_REASONS.items():
        if counts[kind]:
            click.echo(f"Left {counts[kind]:,} {description}.")


def _list_dead_letters(reason: str | None, since: int, limit: int, as_json: bool) -> None:
    settings = load_command_settings()
    counts = Counter[str]()
    latest = deque[DeadLetter](maxlen=limit)
    with closing(open_broker(settings.kafka)) as broker:
        for dead_letter in read_dead_letters(broker, settings, reason, since):
            counts[dead_letter.metadata.get("reason", "unknown")] += 1
            latest.append(dead_letter)
    # `find_item_id` needs neither the dimension nor the model.
    decoder = Decoder(0, None, create_input_format(settings))
    entries: list[dict[str, Any]] = [
        {
            "letter": record.offset,
            "rejected_at": record.timestamp / 1000,
            "item_id": decoder.find_item_id(record),
            "key": record.key and record.key.decode(errors="replace"),
            **metadata,
        }
        for record, metadata in latest
    ]
    if as_json:
        print_json({"counts": dict(counts.most_common()), "letters": entries})
        return
    totals = [(name, f"{count:,}") for name, count in counts.most_common()]
    click.echo(format_table(["reason", "letters"], totals) if totals else "No dead letters.")
    if entries:
        columns = ["partition", "offset", "item_id", "reason", "detail"]
        rows = [
            [
                entry["letter"],
                format_age(entry["rejected_at"]),
                *((entry.get(column) or "-")[:100] for column in columns),
            ]
            for entry in entries
        ]
        click.echo("\n" + format_table(["letter", "age", *columns], rows))
