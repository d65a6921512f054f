"""`verify`, `backup`, `restore` and `accept-loss`."""

import sys
from dataclasses import asdict

import click

from sidstream.cli.common import config_option, escape_unprintable, json_option, open_command_backends, print_json
lazy from sidstream.admin.backup import create_backup
lazy from sidstream.admin.submit import restore_index, submit_request
lazy from sidstream.admin.verify import verify_index
lazy from sidstream.storage.requests import SkipLostInput
lazy from sidstream.writer.takeover import RecoveryOptions


@click.command()
@click.option("--topic/--no-topic", default=True, show_default=True, help="Also read the whole SID topic.")
@json_option
@config_option
def verify(topic: bool, as_json: bool) -> None:
    """Check the invariants across storage, Redis and Kafka. Exits 1 on a violation."""
    with open_command_backends() as backends:
        result = verify_index(backends, topic)
    if as_json:
        print_json({"ok": not result.problems, **asdict(result)})
    elif result.problems:
        for problem in result.problems:
            click.echo(f"FAILED: {escape_unprintable(problem)}")
    else:
        versions = ", ".join(map(str, result.versions))
        click.echo(f"OK: {result.items:,} items, live versions {versions}, {result.events:,} events read.")
    sys.exit(int(bool(result.problems)))


@click.command()
@click.argument("destination")
@json_option
@config_option
def backup(destination: str, as_json: bool) -> None:
    """Copy the index to a directory or an s3:// URL, while the services run.

    A second backup to the same DESTINATION is incremental, and replaces the first.
    The copy can be used as storage.url.
    """
    with open_command_backends() as backends:
        result = create_backup(backends, destination)
    if as_json:
        print_json(asdict(result))
    else:
        click.echo(f"Backed up {result.items:,} items, to seq {result.seq}, in {escape_unprintable(result.location)}.")
        click.echo(
            f"Files: {result.copied:,} copied ({result.copied_bytes / 1e6:,.1f} MB), "
            f"{result.kept:,} already there, {result.removed:,} removed."
        )


@click.command()
@click.option(
    "--accept-loss", is_flag=True, help="Continue even if events are missing from both the SID topic and storage."
)
@config_option
def restore(accept_loss: bool) -> None:
    """Rebuild a lost or damaged Redis from storage and the SID topic. No published SID changes."""
    with open_command_backends() as backends:
        restore_index(backends, accept_loss)
        header = backends.store.get_header()
    state = header.commit_state
    click.echo(f"Restored {state.live_items:,} items in versions {header.lifecycle.live}, to seq {state.seq}.")


@click.command("accept-loss")
@config_option
def accept_loss() -> None:
    """Resume after Kafka lost records to retention, log compaction, truncation or a re-created topic."""
    with open_command_backends() as backends:
        old_input = backends.store.get_header().commit_state.input
        submit_request(backends, SkipLostInput(), RecoveryOptions(accept_loss=True))
        new_input = backends.store.get_header().commit_state.input
    click.echo(f"The input offsets were {old_input.offsets} and are now {new_input.offsets}.")
    click.echo("Resend any lost items; duplicates are ignored.")
