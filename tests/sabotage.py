"""Disable one safeguard, to show that the checkers detect it. `python -m tests.sabotage NAME run` runs a daemon."""

import sys
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

from sidstream.cli import cli
from sidstream.observability.health import Health
from sidstream.serde.events import Cursor
from sidstream.settings import load_settings
from sidstream.storage import scripts, segments
from sidstream.storage.object_store import open_object_store
from sidstream.writer import assembly, takeover
from sidstream.writer.publisher import Publisher


@contextmanager
def no_lease_check():
    def remove_fencing_check(script):
        stripped_script = script.replace(scripts.FENCING_CHECK, "")
        return "\n".join(line for line in stripped_script.splitlines() if "lease[" not in line)

    with mock.patch.multiple(
        scripts,
        COMMIT=remove_fencing_check(scripts.COMMIT),
        EXECUTE_FENCED=remove_fencing_check(scripts.EXECUTE_FENCED),
    ):
        yield


@contextmanager
def no_outbox():
    """A new leader assumes that everything committed has been published."""

    def take_over_without_outbox(*arguments):
        result = takeover.take_over_index(*arguments)
        if not result.log_tail:
            return result
        last_state = result.log_tail[-1].commit_state
        topic = result.sid_topic
        topic.cursor = Cursor(last_state.seq, topic.cursor.offset, topic.cursor.epoch)
        return replace(result, last_dead_letter_entry_id=last_state.entry_id)

    with mock.patch.object(assembly, "take_over_index", take_over_without_outbox):
        yield


@contextmanager
def no_repair():
    """A new leader trusts Redis, regardless of the SID topic."""
    has_published_events = takeover._log_has_published_events
    with mock.patch.object(
        takeover, "_log_has_published_events", lambda *arguments: has_published_events(*arguments) or True
    ):
        yield


@contextmanager
def silent_wait_for_storage():
    """While storage fails, the writer publishes nothing, but reports that it is ready."""
    publish_entries = Publisher.publish_entries
    settings = load_settings()
    storage = open_object_store(settings.storage.require_url(), settings.index.name)

    def publish_if_storage_is_available(publisher):
        if segments.list_manifests(storage):
            publish_entries(publisher)

    with (
        mock.patch.object(Publisher, "publish_entries", publish_if_storage_is_available),
        mock.patch.object(Health, "describe_stalls", return_value=""),
    ):
        yield


if __name__ == "__main__":
    with globals()[sys.argv[1]]():
        cli(sys.argv[2:])
