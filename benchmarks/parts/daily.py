"""The daily jobs, each beside its unavoidable I/O.

The commands run in this process, so that neither side pays for starting Python.
"""

import os
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import BenchmarkDeployment, open_deployment
from benchmarks.parts.build import measure_seconds
from sidstream.core.arrays import normalize_rows
from sidstream.files.read.embeddings import read_embeddings
from sidstream.files.sid_table import SidTable, write_parquet
from sidstream.storage.redis_commands import format_sids
from tests.deployment import make_item_ids
from tests.servers import Servers

SYNC_ITEMS = 1_000_000
CATALOG_ITEMS = 200_000
HISTORY_SIDS = 10_000_000
HISTORY_LENGTH = 20
_CHUNK_ROWS = 100_000


def _load_synthetic_sids(deployment: BenchmarkDeployment, vectors: np.ndarray) -> np.ndarray:
    """Load with synthetic SIDs, 20 to a cluster: a build would take most of the run, and is not what is timed."""
    rows = np.arange(len(vectors))
    sids = np.column_stack([*np.unravel_index(rows // 20 * 331 % 256**3, (256,) * 3), rows % 20]).astype(np.int32)
    np.save(matrix := deployment.directory / "catalog.npy", vectors)
    (ids_path := deployment.directory / "ids.txt").write_text("\n".join(make_item_ids(len(rows))))
    write_parquet(SidTable(make_item_ids(len(rows)), sids), sids_path := deployment.directory / "sids.parquet")
    deployment.run("load", matrix, "--ids", ids_path, "--sids", sids_path)
    deployment.wait_for_aof_rewrite()
    return sids


def measure_sync(data_directory: Path, servers: Servers) -> None:
    """1% of the items differ: a third of those are new, a third are deleted, and a third have a new vector."""
    base = np.load(data_directory / "catalog200k" / "embeddings.npy")
    vectors = np.concatenate([np.roll(base, shift, axis=1) for shift in range(SYNC_ITEMS // len(base))])
    with open_deployment(servers) as deployment:
        _load_synthetic_sids(deployment, vectors)
        rng = np.random.default_rng(0)
        item_ids = np.array(make_item_ids(len(vectors)), object)
        third = SYNC_ITEMS // 300
        renamed, changed = rng.permutation(len(item_ids))[: 2 * third].reshape(2, -1)
        item_ids[renamed] = make_item_ids(third, "new")
        vectors[changed] = vectors[changed, ::-1]
        order = rng.permutation(len(item_ids))
        dump = deployment.directory / "dump.parquet"
        schema = pa.schema({"item_id": pa.string(), "embedding": pa.list_(pa.float32(), vectors.shape[1])})
        with pq.ParquetWriter(dump, schema, use_dictionary=False, compression="none") as writer:
            for rows in np.split(order, len(order) // _CHUNK_ROWS):
                column = pa.FixedSizeListArray.from_arrays(normalize_rows(vectors[rows]).ravel(), vectors.shape[1])
                writer.write_table(pa.table([item_ids[rows], column], schema=schema))
        del vectors
        os.sync()  # Excludes the dump's writeback from the timing.
        read_seconds = measure_seconds(partial(read_embeddings, dump), 2)
        sync_seconds = measure_seconds(partial(deployment.run, "sync", dump, "--as-of", "2020-01-01T00:00Z"))
        sent = sum(
            deployment.open_backends().broker.describe_topic(deployment.get_topic("embeddings")).end_offsets.values()
        )
    print(
        f"sync of {len(item_ids):,} items: {sync_seconds:.1f} s; reading the file {read_seconds:.1f} s; "
        f"{sync_seconds / read_seconds:.1f}x"
    )
    print(f"  {sent:,} records sent, for {3 * third:,} differences")


def _copy_parquet(path: Path, output: Path) -> None:
    pq.write_table(pq.read_table(path), output)


def _copy_json(path: Path, output: Path) -> None:
    decoder = msgspec.json.Decoder()
    encoder = msgspec.json.Encoder()
    with path.open("rb") as source, output.open("wb") as target:
        target.writelines(encoder.encode(decoder.decode(line)) + b"\n" for line in source)


def measure_translate(data_directory: Path, servers: Servers) -> None:
    """Every item is in the histories, equally often. From version 1 to itself, which costs what any pair does."""
    with open_deployment(servers, dimension=8) as deployment:
        sids = _load_synthetic_sids(
            deployment, np.random.default_rng(0).standard_normal((CATALOG_ITEMS, 8), np.float32)
        )
        rows = np.random.default_rng(1).integers(CATALOG_ITEMS, size=HISTORY_SIDS)
        offsets = np.arange(0, HISTORY_SIDS + 1, HISTORY_LENGTH)
        users = np.arange(HISTORY_SIDS // HISTORY_LENGTH)
        lists = pa.ListArray.from_arrays(np.arange(0, 4 * HISTORY_SIDS + 1, 4), sids[rows].ravel())
        texts = pa.array(format_sids(sids)).take(rows)
        for name, cells in (("lists.parquet", lists), ("texts.parquet", texts), ("texts.jsonl", texts)):
            path = deployment.directory / name
            output = deployment.directory / f"new-{name}"
            table = pa.table({"user": users, "history": pa.ListArray.from_arrays(offsets, cells)})
            if path.suffix == ".parquet":
                pq.write_table(table, path)
            else:
                with path.open("wb") as file:
                    file.writelines(msgspec.json.Encoder().encode_lines(b.to_pylist()) for b in table.to_batches(5000))
            copy_seconds = measure_seconds(
                partial(_copy_parquet if path.suffix == ".parquet" else _copy_json, path, output), 2
            )
            translate_seconds = measure_seconds(
                partial(deployment.run, "translate", path, "--field", "history", "--from", 1, "--to", 1, "-o", output),
                2,
            )
            print(
                f"translate {name}: {translate_seconds:.1f} s; reading and writing it {copy_seconds:.1f} s; "
                f"{translate_seconds / copy_seconds:.1f}x"
            )
