"""Creates a build's options, executor and inputs from the settings."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from sidstream.core.arrays import Codes, Mask, Matrix
from sidstream.core.build import CollaborativeEmbeddings, Dataset, Progress, rebuild
from sidstream.core.build.dataset import get_default_shard_items
from sidstream.core.build.executor import Executor, InlineExecutor
from sidstream.core.layout import BuildOptions, Layout
from sidstream.files.read.interactions.reader import MatchedInteractions, read_interactions
from sidstream.files.read.table import LogCallback
from sidstream.settings import Settings
lazy from sidstream.core.in_memory import create_warm_start
lazy from sidstream.executors.dask import open_dask_executor
lazy from sidstream.executors.local import LocalExecutor
lazy from sidstream.storage.object_store import open_object_store


def get_build_options(settings: Settings) -> BuildOptions:
    return BuildOptions(
        codebook_sizes=settings.index.codebook_sizes,
        split_threshold=settings.index.split_threshold,
        seed=settings.build.seed,
        method=settings.build.method,
        schedule=settings.build.schedule,
    )


@contextmanager
def open_executor(settings: Settings, item_count: int, dimension: int) -> Iterator[Executor]:
    """Yield the executor for `item_count` items. Without Dask, a single shard needs no scratch files."""
    if settings.build.dask_scheduler is not None:
        storage = open_object_store(settings.storage.require_url())
        with open_dask_executor(settings.build.dask_scheduler, storage) as executor:
            yield executor
    elif item_count > (settings.build.shard_items or get_default_shard_items(dimension)):
        yield LocalExecutor()
    else:
        yield InlineExecutor()


@contextmanager
def open_dataset(settings: Settings, vectors: Matrix) -> Iterator[Dataset]:
    with open_executor(settings, *vectors.shape) as executor:
        yield Dataset.from_array(vectors, executor, settings.build.shard_items)


def read_configured_interactions(
    settings: Settings, item_ids: Sequence[str], log_callback: LogCallback | None = None
) -> MatchedInteractions | None:
    """Read the file that `build.interactions` names, if any. Nothing is cached."""
    path = settings.build.interactions
    return None if path is None else read_interactions(path, item_ids, settings.build, log_callback)


def rebuild_layout(
    dataset: Dataset,
    had_sid: Mask,
    old_sids: Codes,
    settings: Settings,
    progress: Progress | None = None,
    collaborative_embeddings: CollaborativeEmbeddings | None = None,
    used_interactions: bool = False,
) -> Layout:
    """Rebuild with a warm start from `old_sids`, the SIDs of the items for which `had_sid` [items] is set."""
    options = get_build_options(settings)
    previous = replace(create_warm_start(dataset, had_sid, old_sids, options), uses_interactions=used_interactions)
    return rebuild(dataset, previous, options, progress=progress, collaborative_embeddings=collaborative_embeddings)
