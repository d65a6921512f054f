"""Reading each format, beside the bare library call: python -m benchmarks.files DATA [FORMAT ...]

The bare call is the shortest library code that ends with the same matrix and list of ids.
It has the layout hard-coded and validates nothing. Files are in the page cache; the best run counts.
"""

import base64
import gzip
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet as pq

from sidstream.core.arrays import Matrix, normalize_rows
from sidstream.files.read.embeddings import read_embeddings

RUNS = 3
BINARY_ROWS = 200_000
TEXT_ROWS = 20_000
SLOW_ROWS = 4_000

Write = Callable[[Path, list[str], Matrix], Any]
Read = Callable[[Path], tuple[list[str] | None, Matrix]]


def to_list_table(item_ids: list[str], vectors: Matrix) -> pa.Table:
    column = pa.ListArray.from_arrays(np.arange(len(item_ids) + 1) * vectors.shape[1], vectors.ravel())
    return pa.table({"item_id": item_ids, "embedding": column})


def to_wide_table(item_ids: list[str], vectors: Matrix) -> pa.Table:
    return pa.table({"item_id": item_ids} | {f"dim_{n}": values for n, values in enumerate(vectors.T)})


def write_npy(dtype: str, path: Path, _: list[str], vectors: Matrix) -> None:
    np.save(path, (vectors * 127).astype(dtype))


def write_partitions(path: Path, item_ids: list[str], vectors: Matrix) -> None:
    path.mkdir()
    table = to_list_table(item_ids, vectors)
    size = len(item_ids) // 8
    for partition in range(8):
        pq.write_table(table.slice(partition * size, size), path / f"part-{partition}.parquet")


def write_jsonl(path: Path, item_ids: list[str], vectors: Matrix) -> None:
    data_directory = msgspec.json.Encoder().encode_lines(to_list_table(item_ids, vectors).to_pylist())
    path.write_bytes(gzip.compress(data_directory, 1) if path.suffix == ".gz" else data_directory)


def write_wide(separator: str, path: Path, item_ids: list[str], vectors: Matrix) -> None:
    pyarrow.csv.write_csv(to_wide_table(item_ids, vectors), path, pyarrow.csv.WriteOptions(delimiter=separator))


def write_cells(format_vector: Callable[[Matrix], str], path: Path, item_ids: list[str], vectors: Matrix) -> None:
    pyarrow.csv.write_csv(pa.table({"item_id": item_ids, "embedding": list(map(format_vector, vectors))}), path)


def parse_list_table(table: pa.Table) -> tuple[list[str], Matrix]:
    values = pa.compute.list_flatten(table["embedding"]).to_numpy()
    return table["item_id"].to_pylist(), values.reshape(len(table), -1)


def parse_wide_table(table: pa.Table) -> tuple[list[str], Matrix]:
    columns = table.drop_columns("item_id").to_batches()
    return table["item_id"].to_pylist(), np.concatenate([batch.to_tensor() for batch in columns])


def read_wide(separator: str, path: Path) -> tuple[list[str], Matrix]:
    blocks = pyarrow.csv.ReadOptions(block_size=8 << 20)
    return parse_wide_table(pyarrow.csv.read_csv(path, blocks, pyarrow.csv.ParseOptions(delimiter=separator)))


def read_cells(parse: Callable[[str], Any], path: Path) -> tuple[list[str], Matrix]:
    table = pyarrow.csv.read_csv(path, parse_options=pyarrow.csv.ParseOptions(newlines_in_values=True))
    vectors = np.array([parse(cell) for cell in table["embedding"].to_pylist()], np.float32)
    return table["item_id"].to_pylist(), vectors


def read_npy(path: Path) -> tuple[list[str], Matrix]:
    vectors = np.load(path)
    return [f"{row}" for row in range(len(vectors))], vectors


def read_npz(path: Path) -> tuple[list[str], Matrix]:
    with np.load(path) as arrays:
        return arrays["ids"].tolist(), arrays["embeddings"]


def read_parquet(path: Path) -> tuple[list[str], Matrix]:
    return parse_list_table(pq.read_table(path))


def read_jsonl(path: Path) -> tuple[list[str], Matrix]:
    return parse_list_table(pyarrow.json.read_json(path))


CASES: dict[str, tuple[int, Write, Read]] = {
    "float32.npy": (BINARY_ROWS, partial(write_npy, "f4"), read_npy),
    "float16.npy": (BINARY_ROWS, partial(write_npy, "f2"), read_npy),
    "int8.npy": (BINARY_ROWS, partial(write_npy, "i1"), read_npy),
    # The same against np.load alone, which gives no ids.
    "float32-matrix-only.npy": (BINARY_ROWS, partial(write_npy, "f4"), lambda p: (None, np.load(p))),
    "int8-matrix-only.npy": (BINARY_ROWS, partial(write_npy, "i1"), lambda p: (None, np.load(p))),
    "arrays.npz": (BINARY_ROWS, lambda p, i, v: np.savez(p, ids=i, embeddings=v), read_npz),
    "lists.parquet": (BINARY_ROWS, lambda p, i, v: pq.write_table(to_list_table(i, v), p), read_parquet),
    "parquet-folder": (BINARY_ROWS, write_partitions, read_parquet),
    "wide.parquet": (
        BINARY_ROWS,
        lambda p, i, v: pq.write_table(to_wide_table(i, v), p, use_dictionary=False),
        lambda p: parse_wide_table(pq.read_table(p)),
    ),
    "lines.jsonl": (TEXT_ROWS, write_jsonl, read_jsonl),
    "lines.jsonl.gz": (SLOW_ROWS, write_jsonl, read_jsonl),
    "wide.csv": (TEXT_ROWS, partial(write_wide, ","), partial(read_wide, ",")),
    "wide.tsv": (TEXT_ROWS, partial(write_wide, "\t"), partial(read_wide, "\t")),
    "python-lists.csv": (
        TEXT_ROWS,
        partial(write_cells, lambda row: msgspec.json.encode(row.tolist()).decode().replace(",", ", ")),
        partial(read_cells, msgspec.json.decode),
    ),
    "numpy-lists.csv": (
        SLOW_ROWS,
        partial(write_cells, str),
        partial(read_cells, lambda cell: np.fromstring(cell[1:-1], sep=" ")),
    ),
    "base64.csv": (
        TEXT_ROWS,
        partial(write_cells, lambda row: base64.b64encode(row.tobytes()).decode()),
        partial(read_cells, lambda cell: np.frombuffer(base64.b64decode(cell), "<f4")),
    ),
}


def measure_seconds(call: Callable[[Path], Any], path: Path) -> float:
    start = time.perf_counter()
    result = call(path)
    elapsed = time.perf_counter() - start
    del result
    return elapsed


def main(data_directory: Path, names: list[str]) -> None:
    catalog = normalize_rows(np.load(data_directory / "catalog200k" / "embeddings.npy"))
    print("| File | Rows | Bare call, ms | sidstream, ms | Ratio |\n| --- | --- | --- | --- | --- |")
    for name in names or CASES:
        rows, write, read_baseline = CASES[name]
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory) / name
            write(path, [f"sku{row:07}" for row in range(rows)], catalog[:rows])
            item_ids, vectors = read_baseline(path)
            embeddings = read_embeddings(path)
            assert item_ids in (None, embeddings.item_ids)
            assert np.allclose(vectors[::97], embeddings.vectors[::97], atol=1e-6)
            del item_ids, vectors, embeddings
            times = np.array(
                [[measure_seconds(read_baseline, path), measure_seconds(read_embeddings, path)] for _ in range(RUNS)]
            )
        baseline_ms, sidstream_ms = 1000 * times.min(axis=0)
        print(
            f"| {name} | {rows:,} | {baseline_ms:,.0f} | {sidstream_ms:,.0f} | {sidstream_ms / baseline_ms:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
