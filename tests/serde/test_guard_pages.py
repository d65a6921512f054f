"""The compiled parsers stay inside their buffers, for any input."""

import random
import resource
import signal
from collections import Counter
from itertools import product

import numpy as np
import pytest

from sidstream.errors import Unavailable
from sidstream.serde import packed
from sidstream.serde.input.vector_scan import scan_vectors
from sidstream.serde.record_scan import scan_records
from tests.fuzz import mutate_bytes
from tests.guard_pages import GuardedRegion, guard_arguments, run_in_subprocess
from tests.serde.records import build_record_batch, read_record_batch

EXTREME_VARINTS = [
    b"\0",
    b"\1",
    b"\x7e",
    b"\x80",
    b"\xff" * 11,
    b"\xfe" + b"\xff" * 8 + b"\1",
    b"\xff" * 9 + b"\1",
]


def generate_corrupt_slices():
    """Yield every truncation of a batch, an extreme varint at every offset, and random mutations."""
    records = [
        (5, b"key", b"value" * 30, [("name", b"content")]),
        (1 << 40, None, None, []),
        (0, b"", b"v", []),
    ]
    (batch_slice,) = read_record_batch(build_record_batch(records)).chunks
    data = bytes(batch_slice.data)
    rng = random.Random(0)
    for offset in range(len(data) + 1):
        yield batch_slice._replace(data=data[:offset])
        for varint in EXTREME_VARINTS:
            for rest in (b"", data[offset + 1 :], data[offset + len(varint) :]):
                yield batch_slice._replace(data=data[:offset] + varint + rest, start=rng.randrange(3))
    for _ in range(3000):
        mutant = bytearray(data[: rng.choice([None, rng.randint(1, len(data))])])
        for _ in range(rng.randint(1, 4)):
            mutant[rng.randrange(-min(len(mutant), 40), min(len(mutant), 12))] = rng.randrange(256)
        yield batch_slice._replace(data=bytes(mutant), end=rng.randint(1, 4))


def parse_corrupt_slices():
    outcomes = Counter()
    for at_end in (False, True):
        packed.scan_records = guard_arguments(scan_records, at_end)
        # With the small limit, the first record counts as truncated.
        for packed.MAX_RECORD_BYTES in (20, 1000):
            for batch_slice in generate_corrupt_slices():
                try:
                    outcomes["parsed"] += (
                        len(list(packed.PackedRecords([batch_slice]))) == batch_slice.end - batch_slice.start
                    )
                except Unavailable:
                    outcomes["corrupt"] += 1
    assert min(outcomes["parsed"], outcomes["corrupt"]) > 5000, outcomes


def generate_corrupt_values():
    """Yield every truncation of texts that reach each path of the float parser, and random mutations."""
    rng = random.Random(0)
    numbers = ["0.12345678901234567", "-0.5", "1e-5", "-12345678901234567.25E+2", "0", "0." + "7" * 45]
    for first, last in product(numbers, repeat=2):
        text = f'{{"a\\"":"[","b":[1],"v":[{first}, {last} ],"padding":"{"x" * 32}"}}'.encode()
        yield from (text[:size] for size in range(len(text) + 1))
        yield from (mutate_bytes(text, rng)[: rng.choice([None, rng.randrange(len(text))])] for _ in range(100))


def parse_corrupt_values():
    outcomes = Counter()
    for at_end in (False, True):
        scan = guard_arguments(scan_vectors, at_end)
        for value in generate_corrupt_values():
            list_spans = np.zeros((2, 1), np.int64)
            scan(
                np.frombuffer(value, np.uint8),
                np.array([[0], [len(value)]]),
                np.zeros((1, 2), np.float32),
                list_spans,
            )
            outcomes["parsed" if list_spans[1, 0] else "skipped"] += 1
    assert min(outcomes["parsed"], outcomes["skipped"]) > 2000, outcomes


def scan_with_excess_slice_size():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    data = GuardedRegion().copy_array(np.frombuffer(b"\x80", np.uint8), at_end=True)
    outputs = [np.empty(shape, np.int64) for shape in ((3, 1), (5, 1), 1)]
    scan_records(data, np.array([[2, 0, 1, 0, 0, 0, 0]]), 1000, *outputs)


@pytest.mark.parametrize("parse", [parse_corrupt_slices, parse_corrupt_values])
def test_a_parser_stays_inside_its_buffers(parse):
    result = run_in_subprocess(parse)
    assert result.returncode == 0, result.stderr


def test_a_guard_page_detects_a_read_of_one_byte_too_many():
    result = run_in_subprocess(scan_with_excess_slice_size)
    # NUMBA_BOUNDSCHECK intercepts the read first.
    assert result.returncode in (-signal.SIGSEGV, -signal.SIGBUS) or "IndexError" in result.stderr
