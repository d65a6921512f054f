"""Input at a stated limit is accepted, and input above it is rejected in bounded time and memory."""

import json
import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from sidstream.errors import InvalidInput
from sidstream.limits import MAX_DIMENSION, MAX_EVENT_BYTES, MAX_ID_BYTES, MAX_JSON_DEPTH
from sidstream.serde.decoder import Decoder
from sidstream.serde.records import BINARY_CONTENT_TYPE
from sidstream.settings import load_settings
from tests.serde.records import Record, decode_record

MEMORY_HEADROOM_BYTES = 64 << 20


def build_record(item_id="a", embedding="[1,1,1,1]", extra="0"):
    return Record(None, f'{{"item_id":"{item_id}","embedding":{embedding},"extra":{extra}}}'.encode())


def build_nested_record(levels):
    return build_record(extra="[" * (levels - 1) + "]" * (levels - 1))


def build_padded_record(size):
    return Record(None, build_record().value.ljust(size))


def build_over_limit_cases():
    large_size = MAX_EVENT_BYTES - 100
    return [
        ("too_large", build_padded_record(MAX_EVENT_BYTES + 1)),
        ("too_large", build_padded_record(2 * MEMORY_HEADROOM_BYTES)),
        ("too_deep", build_nested_record(MAX_JSON_DEPTH + 1)),
        ("too_deep", build_nested_record(large_size // 2)),
        ("too_deep", Record(None, b'{"a":' * (large_size // 5))),
        ("invalid_json", Record(None, b"]" * (large_size // 2) + b"[" * (large_size // 2))),
        ("invalid_json", Record(None, b"[[" + b'"\\' * (large_size // 2))),
        ("invalid_json", Record(None, b"[[" + b'"' * large_size)),
        ("invalid_json", build_record(embedding=f"[{'9' * large_size}]")),
        ("invalid_id", build_record("x" * (MAX_ID_BYTES + 1))),
        ("invalid_id", build_record("é" * (MAX_ID_BYTES // 2 + 1))),
        ("invalid_id", Record(b"x" * large_size, None)),
        ("invalid_embedding", build_record(embedding=f"[{'[],' * (large_size // 3)}NaN]")),
        ("invalid_embedding", build_record(embedding=f'"{"(" * large_size}"')),
        ("wrong_dimension", build_record(embedding=f"[{'1,' * (large_size // 2)}1]")),
        ("wrong_dimension", Record(b"a", bytes(large_size), [("content-type", BINARY_CONTENT_TYPE)])),
    ]


def decode_under_rlimits():
    cases = build_over_limit_cases()
    decode_record(build_record())
    used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used_bytes + MEMORY_HEADROOM_BYTES, used_bytes + MEMORY_HEADROOM_BYTES))
    # Quadratic work would take hours.
    resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 10,) * 2)
    for expected, record in cases:
        print(json.dumps([expected, decode_record(record)]))


def test_input_above_a_limit_is_rejected_under_memory_and_cpu_rlimits():
    command = [sys.executable, "-c", "from tests.serde.test_limits import *; decode_under_rlimits()"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    expected, actual = zip(*map(json.loads, result.stdout.splitlines()), strict=True)
    assert actual == expected


def test_input_at_a_limit_is_accepted():
    for record in (
        build_padded_record(MAX_EVENT_BYTES),
        build_nested_record(MAX_JSON_DEPTH),
        build_record(extra=f'"{"[" * 100}"'),
    ):
        assert decode_record(record) == ("a", [0.5] * 4)
    assert decode_record(build_record("é" * (MAX_ID_BYTES // 2)))[0] == "é" * (MAX_ID_BYTES // 2)


def test_max_dimension_fits_in_an_event_and_a_larger_one_is_rejected(monkeypatch):
    values = np.random.default_rng(0).standard_normal(MAX_DIMENSION) * 1e-10
    batch, _ = Decoder(MAX_DIMENSION, None).decode([build_record(embedding=str(values.tolist()))])
    assert batch.vectors[0] @ values / np.linalg.norm(values) == pytest.approx(1, abs=1e-3)
    monkeypatch.setenv("SIDSTREAM_INDEX__DIMENSION", str(MAX_DIMENSION + 1))
    with pytest.raises(InvalidInput, match=f"index.dimension.*{MAX_DIMENSION}"):
        load_settings()
