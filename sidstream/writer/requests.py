"""Step 1 for requests from commands and the compactor: one at a time, each as one log entry."""

from collections.abc import Callable, Generator, Iterable, Sequence
from itertools import chain, islice

import msgspec
from msgspec.structs import replace

from sidstream.core.index.sid_tree import create_random_codebooks
from sidstream.errors import InvalidInput
from sidstream.observability.logging import log
from sidstream.observability.metrics import WriterMetrics
from sidstream.serde.attributes import AttributeSchema, merge_attribute_schemas
from sidstream.storage import leader_commands, redis_commands, requests, segments, tables
from sidstream.storage import lifecycle as rules
from sidstream.storage.model import BuildInfo, FileEdit, PreparedVersion, StoredFile, VersionUsage
from sidstream.storage.object_store import ObjectStore
from sidstream.storage.redis_store import Command, RedisStore
from sidstream.storage.requests import Envelope, Reply
from sidstream.storage.snapshot import Snapshot
from sidstream.writer.adopt import RequestSteps, snapshot_items, stage_and_catch_up, store_candidate
from sidstream.writer.commit import CommitPipeline
from sidstream.writer.file_jobs import REJECTION_ERRORS, FileJobs
from sidstream.writer.index_state import IndexState
from sidstream.writer.outbox import Outbox
from sidstream.writer.stream.input_reader import InputReader
from sidstream.writer.transaction import Transaction, complete_request_transaction


class RequestHandler:
    """Executes the requests queued in Redis. A long request runs in steps, interleaved with stream batches."""

    def __init__(
        self,
        store: RedisStore,
        storage: ObjectStore,
        index: IndexState,
        pipeline: CommitPipeline,
        outbox: Outbox,
        reader: InputReader,
        metrics: WriterMetrics,
        clock: Callable[[], float],
    ) -> None:
        self._store = store
        self._keys = store.keys
        self._storage = storage
        self._index = index
        self._pipeline = pipeline
        self._outbox = outbox
        self._reader = reader
        self._metrics = metrics
        self._clock = clock
        self._steps: Generator[list[Command] | None] | None = None
        self.file_jobs = FileJobs()
        # Whether the current request is blocked on storage.
        self.is_waiting = False

    @property
    def is_busy(self) -> bool:
        return self._steps is not None

    def ensure_version(self, seed: int) -> None:
        """Create version 1 with random codebooks if the index has no version, as its first item needs one."""
        spec = self._index.spec
        commit_state = self._pipeline.commit_state
        if not self._pipeline.lifecycle.versions:
            codebooks = create_random_codebooks(spec.codebook_sizes, spec.dimension, seed)
            transaction = Transaction(replace(commit_state, usage={1: VersionUsage()}))
            transaction.tables = {tables.get_codebooks_table_name(1): tables.from_codebooks(codebooks)}
            transaction.lifecycle = rules.create_lifecycle(BuildInfo(), self._clock())
            self._commit_request(transaction)

    def declare_attributes(self, declared: AttributeSchema) -> None:
        """Add the attributes of `declared` that the index lacks. Raises InvalidInput if it changes a type."""
        commit_state = self._pipeline.commit_state
        schema = merge_attribute_schemas(commit_state.attribute_schema, declared)
        if schema != commit_state.attribute_schema:
            log.info("attributes declared", attributes=schema)
            self._commit_request(Transaction(replace(commit_state, attribute_schema=schema)))

    def run_next_step(self) -> None:
        """Run the next step of the oldest request."""
        self._pipeline.flush()
        if self._steps is None:
            # A request starts only once the previous one is stored, so that it sees the current manifest.
            if self._outbox.has_request or not (pending_requests := self._store.list_pending_requests()):
                return
            self._steps = self._process_request(*pending_requests[0])
        # If the step raises, `_steps` stays None and the request restarts.
        steps = self._steps
        self._steps = None
        self.is_waiting = False
        with self._metrics.time_stage("adopt"):
            for commands in islice(steps, 1):
                self._steps = steps
                self.is_waiting = commands is None
                if commands:
                    self._pipeline.write_staged_keys(commands)

    def _process_request(self, request_id: str, data: bytes) -> Generator[list[Command] | None]:
        rejection = None
        try:
            envelope = msgspec.json.decode(data, type=Envelope)
            if self._clock() - envelope.sent_at > requests.LIFETIME_SECONDS:
                raise InvalidInput("the request waited too long for a writer")
            transaction = yield from self._execute_request(envelope.request)
        except REJECTION_ERRORS as error:
            log.warning("request rejected", cause=str(error))
            transaction = Transaction(self._pipeline.commit_state, redis_commands.clear_staged(self._keys))
            rejection = str(error)
        reply = Reply(self._pipeline.commit_state.entry_id + 1, rejection)
        transaction.commands += leader_commands.write_reply(self._keys, request_id, reply)
        self._commit_request(transaction)

    def _execute_request(self, request: requests.Request) -> RequestSteps:
        lifecycle = self._pipeline.lifecycle
        commit_state = self._pipeline.commit_state
        match request:
            case requests.Adopt() | requests.Load() if rules.has_build(lifecycle, request.build):
                # A duplicate: Redis was rolled back and lost the reply.
                return Transaction(commit_state)
            case requests.Adopt():
                return (yield from self._adopt_version(request))
            case requests.Load():
                return (yield from self._load_first_version(request))
            case requests.Merge(edits):
                yield from self.file_jobs.await_job(lambda: self._check_merge(edits))
                return Transaction(self._pipeline.commit_state, edits=edits)
            case requests.SkipLostInput():
                return Transaction(replace(commit_state, input=self._reader.skip_lost_input(commit_state.input)))
        return Transaction(commit_state, lifecycle=rules.apply_request(lifecycle, request, self._clock()))

    def _adopt_version(self, request: requests.Adopt) -> RequestSteps:
        """Adopt in two log entries. The first stores the files, so the second's event need not wait for storage."""
        pipeline = self._pipeline
        version_id = request.version
        build = request.build
        # Rejects a stale candidate before any work is done.
        rules.add_version(pipeline.lifecycle, version_id, build, self._clock())
        items = snapshot_items(self._index.catalog.items)
        yield from self.file_jobs.await_job(lambda: self._check_files(request.files.values()))
        edits, assignments, codebooks = yield from self.file_jobs.await_job(
            lambda: store_candidate(self._storage, items, request, self._clock)
        )
        prepared = replace(pipeline.lifecycle, prepared=PreparedVersion(version_id, build))
        self._commit_request(Transaction(pipeline.commit_state, edits=edits, lifecycle=prepared))
        while self._outbox.has_request:
            yield None
        transaction = yield from stage_and_catch_up(
            self._keys, pipeline, self._index, self._reader, self.file_jobs, version_id, assignments, codebooks, build
        )
        transaction.lifecycle = rules.add_version(
            prepared, version_id, build, self._clock(), pipeline.commit_state.entry_id + 1
        )
        return transaction

    def _load_first_version(self, request: requests.Load) -> RequestSteps:
        snapshot = Snapshot(self._storage, replace(self._outbox.manifest, files=request.files))
        self._check_empty()
        schema = merge_attribute_schemas(self._pipeline.commit_state.attribute_schema, request.attribute_schema)
        yield from self.file_jobs.await_job(lambda: self._check_files(request.files.values()))
        items, assignments = yield from self.file_jobs.await_job(lambda: (snapshot.items, snapshot.read_assignments(1)))
        yield from redis_commands.stage_version(self._keys, items, assignments, items.is_live)
        if tables.ATTRIBUTES in request.files:
            texts = yield from self.file_jobs.await_job(lambda: snapshot.read_attribute_column("values"))
            yield from redis_commands.stage_attributes(self._keys, items, texts)
        self._check_empty()
        self._index.invalidate_cache()
        return Transaction(
            replace(
                self._pipeline.commit_state,
                usage={1: VersionUsage(len(assignments))},
                live_items=request.build.items,
                attribute_schema=schema,
            ),
            [*redis_commands.publish_staged(self._keys, 1), redis_commands.publish_staged_attributes(self._keys)],
            edits=[FileEdit(name, files) for name, files in request.files.items()],
            lifecycle=rules.create_lifecycle(request.build, self._clock(), request.pin),
        )

    def _check_merge(self, edits: Sequence[FileEdit]) -> None:
        referenced_names = segments.get_segment_names(self._outbox.manifest)
        if not all(referenced_names.issuperset(edit.removed or ()) for edit in edits):
            raise InvalidInput("another worker has merged these files meanwhile")
        self._check_files(edit.added for edit in edits)

    def _check_files(self, file_lists: Iterable[list[StoredFile]]) -> None:
        """Reject files of another process that are missing, or old enough to be garbage-collected."""
        stored_names = set(self._storage.list_names(segments.SEGMENTS)) - self._outbox.manifest.replaced.keys()
        cutoff_time = self._clock() - requests.FILE_LIFETIME_SECONDS
        for file in chain.from_iterable(file_lists):
            if file.name not in stored_names:
                raise InvalidInput(f"{file.name} is not in the writer's storage")
            if (segments.parse_write_time(file.name) or 0) < cutoff_time:
                raise InvalidInput(
                    f"{file.name} is older than {requests.FILE_LIFETIME_SECONDS} s; check for clock skew"
                )

    def _check_empty(self) -> None:
        if not self._pipeline.commit_state.is_pristine:
            raise InvalidInput(f"index {self._index.spec.name!r} already has items; use `sidstream send` to add more")

    def _commit_request(self, transaction: Transaction) -> None:
        old_lifecycle = self._pipeline.lifecycle
        for version_id, state, _ in rules.list_transitions(old_lifecycle, transaction.lifecycle or old_lifecycle):
            log.info("version state changed", version=version_id, state=state)
            if state == "retired":
                self._index.remove_version(version_id)
        old_schema = self._pipeline.commit_state.attribute_schema
        self._pipeline.submit_batch(complete_request_transaction(self._keys, transaction, old_lifecycle, old_schema))
        self._pipeline.flush()
