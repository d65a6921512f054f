"""`demo`."""

import shlex
import time
from pathlib import Path
from typing import Any

import click

from sidstream.cli.common import escape_unprintable, existing_path, exit_on_signal
from sidstream.cli.file_options import embedding_options, print_stderr
lazy from sidstream.demo.catalog import generate_shop_catalog, read_catalog
lazy from sidstream.demo.scenario import DemoScenario
lazy from sidstream.demo.stack import STOP_SIGNALS, start_demo_stack
lazy from sidstream.observability.logging import configure_logs
lazy from sidstream.runtime.backends import open_backends
lazy from sidstream.settings import LogSettings


@click.command()
@click.argument("file", required=False, type=existing_path)
@embedding_options
@click.option("--titles", type=existing_path, help="Item titles: one per line, or a table, which may be FILE.")
@click.option("--serve", is_flag=True, help="Keep the servers running, and print the addresses.")
def demo(file: Path | None, titles: Path | None, serve: bool, **columns: Any) -> None:
    """Run the whole system, with no setup, on a synthetic catalog or on FILE."""
    if file is None and (titles or any(columns.values())):
        raise click.UsageError("--titles, --ids and the column options need FILE")

    catalog = generate_shop_catalog() if file is None else read_catalog(file, titles, print_stderr, **columns)
    configure_logs(LogSettings(level="error"))
    is_serving = False
    # A signal raises SystemExit, which stops the servers and removes the temporary directory.
    with (
        exit_on_signal(STOP_SIGNALS, lambda signal_number: 0 if is_serving else 128 + signal_number),
        start_demo_stack() as stack,
        open_backends(stack.settings) as backends,
    ):
        click.echo(f"Started {stack.redis_name}, and librdkafka's test broker for Kafka (NOT DURABLE: a demo only).")
        DemoScenario(stack, backends, catalog, _print_escaped).run()
        if not serve:
            click.echo(
                "\nAdd --serve to keep it running" + ("." if file else ", or give it a file of your own embeddings.")
            )
            return
        click.echo("\nIn another shell, set these and try `sidstream status`. Ctrl-C stops it all.")
        for name, value in stack.environment.items():
            click.echo(f"export {name}={shlex.quote(value)}")
        click.echo(f"# Metrics: http://127.0.0.1:{stack.daemon.port}/metrics")
        click.echo("# With this broker, kafka-python needs api_version=(2, 1).")
        is_serving = True
        click.echo("ready")
        while True:
            stack.check_daemon()
            time.sleep(0.2)


def _print_escaped(text: str) -> None:
    click.echo("\n".join(map(escape_unprintable, text.split("\n"))))
