"""The version lifecycle: `versions`, `promote`, `pin`, `unpin` and `retire`."""

import time
from collections.abc import Sequence
from typing import Any

import click

from sidstream.cli.common import (
    config_option,
    format_table,
    json_option,
    open_command_backends,
    open_command_store,
    print_json,
)
from sidstream.errors import InvalidInput
from sidstream.quality.formatting import format_percent
lazy from sidstream.admin.status import describe_versions
lazy from sidstream.admin.submit import submit_request
lazy from sidstream.storage.lifecycle import apply_request
lazy from sidstream.storage.model import Lifecycle
lazy from sidstream.storage.requests import Pin, Promote, Request, Retire, Unpin

_version_argument = click.argument("version_id", metavar="N", type=click.IntRange(min=1))
_MAX_PIN_NAME_LENGTH = 200


def format_age(timestamp: float) -> str:
    seconds = max(time.time() - timestamp, 0)
    units = (("d", 86_400), ("h", 3600), ("min", 60), ("s", 1))
    unit, unit_seconds = next((pair for pair in units if seconds >= 2 * pair[1]), units[-1])
    return f"{seconds / unit_seconds:.0f} {unit}"


def format_versions_table(descriptions: Sequence[dict[str, Any]]) -> str:
    def format_row(version: dict[str, Any]) -> list[object]:
        build = version["build"]
        is_live = version["state"] != "retired"
        return [
            version["version"],
            version["state"],
            format_age(version["created_at"]),
            f"{version['redis_bytes'] / 1e6:,.1f} MB" if is_live and version["redis_bytes"] is not None else "-",
            f"{version['added_share']:.1%}" if is_live else "-",
            f"{version['splits']:,}" if is_live else "-",
            format_percent(build["churn"][-1]) if build["churn"] else "-",
            "-" if build["silhouette_after"] is None else f"{build['silhouette_after']:.3f}",
            ", ".join(f"{name} ({format_age(pinned_at)})" for name, pinned_at in version["pins"].items()) or "-",
        ]

    header = ["version", "state", "age", "Redis", "added since", "splits", "churn", "silhouette", "pins"]
    return format_table(header, [format_row(version) for version in descriptions])


def _apply_lifecycle_request(request: Request) -> Lifecycle:
    with open_command_backends() as backends:
        # Validate locally first, so that an invalid request never reaches the writer.
        apply_request(backends.store.get_header().lifecycle, request, backends.now())
        submit_request(backends, request)
        return backends.store.get_header().lifecycle


@click.command()
@json_option
@config_option
def versions(as_json: bool) -> None:
    """List the versions, with their pins and the Redis memory of each live one."""
    with open_command_store() as store:
        header = store.get_header()
        descriptions = describe_versions(store, header)
    if as_json:
        print_json(
            {
                "active": header.lifecycle.active,
                "promotion_held": header.lifecycle.is_promotion_paused,
                "versions": descriptions,
            }
        )
        return
    click.echo(format_versions_table(descriptions))
    click.echo(f"\nEach new item is assigned and written once per live version: {len(header.lifecycle.live)} now.")


@click.command()
@_version_argument
@click.option("--resume", is_flag=True, help="Let compaction promote its next version, even after a rollback.")
@config_option
def promote(version_id: int, resume: bool) -> None:
    """Make live version N the active one. An older N is a rollback, and pauses automatic promotion."""
    lifecycle = _apply_lifecycle_request(Promote(version_id, resume))
    click.echo(f"Version {version_id} is active.")
    if lifecycle.is_promotion_paused:
        click.echo("New versions will not be promoted until you promote the newest, or add --resume.")


@click.command()
@_version_argument
@click.option("--name", default="manual", show_default=True, help="The pin's name, such as the model that uses it.")
@config_option
def pin(version_id: int, name: str) -> None:
    """Keep version N live until every pin on it is removed."""
    _apply_lifecycle_request(Pin(version_id, validate_pin_name(name)))
    click.echo(f"Version {version_id} is pinned by {name!r}.")


def validate_pin_name(name: str) -> str:
    if not 0 < len(name) <= _MAX_PIN_NAME_LENGTH:
        raise InvalidInput(f"a pin's name has 1 to {_MAX_PIN_NAME_LENGTH} characters, not {len(name):,}")
    return name


@click.command()
@_version_argument
@click.option("--name", default="manual", show_default=True, help="The pin to remove.")
@click.option("--all", "remove_all", is_flag=True, help="Remove every pin.")
@config_option
def unpin(version_id: int, name: str, remove_all: bool) -> None:
    """Remove a pin from version N."""
    with open_command_store() as store:
        pins = store.get_header().lifecycle.get_version(version_id).pins
    if not remove_all and name not in pins:
        raise InvalidInput(f"version {version_id} has no pin {name!r}; its pins: {list(pins)}")
    remaining_pins = list(
        _apply_lifecycle_request(Unpin(version_id, None if remove_all else name)).versions[version_id].pins
    )
    click.echo(
        f"Version {version_id} is still pinned by {remaining_pins}."
        if remaining_pins
        else f"Version {version_id} has no pins."
    )


@click.command()
@_version_argument
@config_option
def retire(version_id: int) -> None:
    """Permanently remove version N from Redis. Its final table stays in storage."""
    _apply_lifecycle_request(Retire(version_id))
    click.echo(f"Version {version_id} is retired.")
