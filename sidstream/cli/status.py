"""`status`."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import partial
from typing import Any

import click

from sidstream.cli.common import (
    config_option,
    escape_unprintable,
    json_option,
    load_command_settings,
    open_command_store,
    print_json,
)
from sidstream.cli.versions import format_versions_table
from sidstream.errors import SidstreamError
lazy from sidstream.admin.status import get_index_status
lazy from sidstream.kafka import open_broker

_WATCH_SECONDS = 2
# 1 is an error and 2 a usage error.
_EXIT_NEEDS_ATTENTION = 3


@click.command()
@click.option("--watch", is_flag=True, help="Refresh every two seconds, with the input rate.")
@json_option
@config_option
def status(watch: bool, as_json: bool) -> None:
    """Show the health and consumer lag of the index. Exit with 3 if it needs attention."""
    settings = load_command_settings()
    # A short timeout reports a Kafka outage quickly.
    kafka_settings = settings.kafka.model_copy(update={"timeout_seconds": min(settings.kafka.timeout_seconds, 3)})
    with open_command_store() as store, closing(open_broker(kafka_settings)) as broker:
        get_status = partial(get_index_status, store, broker, settings)
        if not watch:
            report = get_status()
            (print_json if as_json else _print_status)(report)
            click.get_current_context().exit(_EXIT_NEEDS_ATTENTION if report["problems"] else 0)
        with suppress(KeyboardInterrupt):
            for report in _watch_status(store.index, get_status):
                if as_json:
                    print_json(report)
                else:
                    click.clear()
                    _print_status(report)
                    click.echo(f"\nAs of {time.strftime('%H:%M:%S %Z')}. Ctrl-C ends.\n")


def _watch_status(index: str, get_status: Callable[[], dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Yield the status periodically. An outage or a lost index is reported as a problem, not raised."""
    previous: tuple[float, int] | None = None
    while True:
        try:
            report = get_status()
        except SidstreamError as error:
            report = {"index": index, "problems": [str(error)]}
        else:
            current = (time.monotonic(), sum(report["input_offsets"].values()))
            if previous:
                report["events_per_second"] = max(current[1] - previous[1], 0) / (current[0] - previous[0])
            previous = current
        yield report
        time.sleep(_WATCH_SECONDS)


def _print_status(report: dict[str, Any]) -> None:
    problems = report["problems"]
    health = click.style("NEEDS ATTENTION", fg="red") if problems else click.style("OK", fg="green")
    click.echo(f"Index {report['index']}: {health}")
    for problem in problems:
        click.echo(f"  ! {escape_unprintable(problem)}")
    if "items" not in report:
        return

    def format_count(name: str, unit: str = "") -> str:
        return "unknown" if report[name] is None else f"{report[name]:,}{unit}"

    rate = f", consuming {report['events_per_second']:,.0f}/s" if "events_per_second" in report else ""
    promotion_note = " (rolled back: automatic promotion is paused)" if report["promotion_held"] else ""
    shape = f"{report['dimension']} dimensions, codes {' x '.join(map(str, report['codebook_sizes']))}"
    attributes = ", ".join(f"{name} ({attribute_type})" for name, attribute_type in report["attributes"].items())
    for label, value in (
        ("leader", report["writer"] or "none"),
        ("consumer lag", format_count("lag", " records") + rate),
        (
            "outbox",
            f"{format_count('unpublished_events')} unpublished events, last seq {format_count('seq')}",
        ),
        (
            "dead letters",
            format_count("dead_letters", " retained; see `sidstream dead-letters`" if report["dead_letters"] else ""),
        ),
        (
            "items",
            f"{format_count('items')}; {shape}" + (f", model {report['model']}" if report["model"] else ""),
        ),
        *([("attributes", attributes)] if attributes else []),
        ("active version", f"{report['active_version'] or 'none yet'}{promotion_note}"),
    ):
        click.echo(f"  {label:<15}{escape_unprintable(value)}")
    click.echo(
        "\n" + format_versions_table([version for version in report["versions"] if version["state"] != "retired"])
    )
