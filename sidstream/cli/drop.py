"""`drop`."""

import click

from sidstream.cli.common import config_option, open_command_backends
lazy from sidstream.admin.drop import drop_index, list_resources


@click.command()
@click.option("--confirm", "confirmation", metavar="NAME", help="The index name; skips the confirmation prompt.")
@config_option
def drop(confirmation: str | None) -> None:
    """Permanently delete the index: its Redis keys, its files, and the topics that were created with it."""
    with open_command_backends() as backends:
        name = backends.store.index
        resources = list_resources(backends)
        click.echo(f"Dropping index {name!r} permanently removes:")
        click.echo(f"  {len(resources.keys):,} keys in Redis at {backends.store.connection.address}")
        click.echo(f"  {len(resources.files):,} files in {backends.storage.location}")
        for topic in resources.owned_topics:
            click.echo(f"  topic {topic}")
        for topic in resources.external_topics:
            click.echo(f"Topic {topic} stays, as there is no record that it was created with this index.")
        if (click.prompt("Type the index name to confirm") if confirmation is None else confirmation) != name:
            raise click.ClickException(f"the confirmation does not match {name!r}; nothing was removed")
        drop_index(backends, resources.uuid)
    click.echo(f"Dropped index {name!r}.")
