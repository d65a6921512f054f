"""Fuzz the decoders: `python -m tests.fuzz SECONDS [SEED]`.

With atheris installed (`uv pip install atheris`), coverage guides the search. Without, it is seeded mutation
alone. A failure prints its input.
"""

import base64
import faulthandler
import random
import struct
import sys
import tempfile
import time
import warnings
from collections import Counter
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from kafka.errors import CorruptRecordError
from kafka.record.default_records import DefaultRecordBatchBuilder

from sidstream.errors import InvalidInput, NeedsOperator, Unavailable
from sidstream.kafka.compat import _Batch
from sidstream.serde import dead_letters, decoder, events, packed, remaps
from sidstream.serde.input import debezium, documents, headers, keys, rows, vectors
from sidstream.serde.records import BINARY_CONTENT_TYPE, build_index_headers
from sidstream.serde.sid import format_sid, parse_sid
from tests.serde.records import Record, assert_decoders_agree, decode_and_cross_check, read_record_batch

_TOKENS = [
    *b'{ } [ ] , : " \\ - . e 0 null true NaN -Infinity 1e999 1e-46 \\u0000 \\ud800 \\udc00 [] {}'.split(),
    *(b'"item_id":', b'"embedding":', b'"op":"delete",', b'"model":', b"18446744073709551616", b"9" * 600),
    *(b"\xef\xbb\xbf", b"\xed\xa0\x80", b"\0", b"\xff", b"\x1c", b" ", b"[" * 31, b'"x":' + b"[" * 5000),
    struct.pack("<I", 0x7F800001),
]
_VECTOR = struct.pack("<4f", 1, -2, 3e-40, 4e30)


def fuzz_json_event(data):
    outcome = decode_and_cross_check(Record(None, data))
    return outcome if isinstance(outcome, str) else "accepted"


def fuzz_binary_event(data):
    outcome = decode_and_cross_check(Record(data[:-16], data[-16:], [("content-type", BINARY_CONTENT_TYPE)]))
    return outcome if isinstance(outcome, str) else "accepted"


def fuzz_sid_text(data):
    with suppress(InvalidInput):
        sid = parse_sid(data.decode(errors="surrogateescape"))
        assert parse_sid(format_sid(sid)) == sid
        return "accepted"
    return "rejected"


def fuzz_sid_event(data):
    with suppress(NeedsOperator):
        event = events.EventSequencer("uuid", events.Cursor()).accept(
            Record(None, data, build_index_headers("uuid", 0))
        )
        return "accepted" if event else "skipped"
    return "rejected"


def fuzz_remap(data):
    with suppress(ValueError, RecursionError):
        message = remaps.decode_message(data)
        assert remaps.decode_message(remaps.encode_message(message)) == message
        return "accepted"
    return "rejected"


def _build_seed_batch(codec):
    builder = DefaultRecordBatchBuilder(2, codec, False, -1, -1, -1, 1 << 20)
    for offset in range(3):
        builder.append(offset, 1000, b"key", _VECTOR * 8, [("content-type", BINARY_CONTENT_TYPE), ("x", None)])
    return bytes(builder.build())


def fuzz_record_batch(data):
    with suppress(CorruptRecordError, Unavailable):
        records = read_record_batch(data.ljust(_Batch.HEADER_STRUCT.size))
        assert_decoders_agree(records)
        return "accepted"
    return "rejected"


_SEEDS = {
    fuzz_json_event: [
        b'{"item_id":"a","embedding":[1,-2.5,3e-3,4],"model":"mini"}',
        b'{"item_id":7,"embedding":"%b","extra":{"a":[1,"b"]}}' % base64.b64encode(_VECTOR),
        b'{"item_id":"a","op":"delete"}',
    ],
    fuzz_binary_event: [b"key" + _VECTOR],
    fuzz_sid_text: [b"12-7-200-3", b"[12, 7, 200, 3]"],
    fuzz_sid_event: [
        events.encode_event(events.Assigned(1, "a", {1: (1, 2)}, (0, 5))),
        events.encode_event(events.Split(1, 1, (1,), (2,), ["a", "b"])),
        events.encode_event(events.Epoch()),
    ],
    fuzz_remap: [remaps.encode_message(remaps.Chunk(1, 2, 0, [("a", None, (1, 2)), ("b", (3, 4), (5, 6))]))],
    fuzz_record_batch: list(map(_build_seed_batch, range(5))),
}


def mutate_bytes(data, rng):
    for _ in range(rng.choice([1, 1, 2, 4])):
        offset = rng.randint(0, len(data))
        source_offset = rng.randint(0, len(data))
        replacement = rng.choice([rng.choice(_TOKENS), rng.randbytes(1), data[source_offset : source_offset + 12], b""])
        data = data[:offset] + replacement + data[offset + rng.choice([0, 1, len(replacement), 4]) :]
    return data


def run_fuzzer(seed):
    """Yield each input's target name and outcome indefinitely. Accepted inputs join the corpus."""
    rng = random.Random(seed)
    corpora = {target: list(seeds) for target, seeds in _SEEDS.items()}
    while True:
        for target, corpus in corpora.items():
            data = mutate_bytes(rng.choice(rng.choice([corpus, _SEEDS[target]])), rng)
            try:
                result = target(data)
            except Exception as error:
                raise AssertionError(f"seed {seed}: {target.__name__}({data!r})") from error
            if result == "accepted" and len(data) < 1000:
                corpus.insert(rng.randint(0, len(corpus)), data)
                del corpus[200:]
            yield target.__name__, result


def run_guided_fuzzer(seconds, seed):
    """An input's first byte chooses the decoder. libFuzzer prints the number of inputs, and exits."""
    import atheris

    targets = list(_SEEDS)
    decoder_namespaces = (
        decoder.Decoder,
        debezium,
        headers,
        documents,
        documents.Fields,
        documents.Parser,
        keys,
        keys.KeyReader,
        rows.RowReader,
        vectors,
    )
    namespaces = (*decoder_namespaces, dead_letters, events.EventSequencer, _Batch, packed, packed.StoredRecord)
    for function in (parse_sid, *(member for namespace in namespaces for member in vars(namespace).values())):
        if hasattr(function, "__code__") and function.__module__.startswith("sidstream"):
            atheris.instrument_func(function)

    def mutate_input(data, size, seed):
        return mutate_bytes(data, random.Random(seed))[:size] if seed % 2 else atheris.Mutate(data, size)

    with tempfile.TemporaryDirectory() as corpus_directory:
        for target_index, target in enumerate(targets):
            for seed_index, data in enumerate(_SEEDS[target]):
                Path(corpus_directory, f"{target_index}-{seed_index}").write_bytes(bytes([target_index]) + data)
        flags = [f"-max_total_time={seconds}", f"-seed={seed + 1}", "-max_len=8192", "-print_final_stats=1"]
        atheris.Setup(
            ["fuzz", corpus_directory, *flags, "-verbosity=0", f"-artifact_prefix={tempfile.gettempdir()}/"],
            lambda data: data and targets[data[0] % len(targets)](data[1:]),
            custom_mutator=mutate_input,
        )
        atheris.Fuzz()


def main(seconds, seed="0"):
    warnings.simplefilter("error", RuntimeWarning)
    # A decoder that never returns is a failure too.
    faulthandler.dump_traceback_later(float(seconds) + 20, exit=True)
    if find_spec("atheris"):
        return run_guided_fuzzer(int(seconds), int(seed))
    deadline = time.monotonic() + float(seconds)
    counts = Counter()
    for outcome in run_fuzzer(int(seed)):
        counts[outcome] += 1
        if time.monotonic() > deadline:
            break
    for (target, result), count in sorted(counts.items()):
        print(f"{target:<20}{result:<19}{count:>10,}")
    print(f"{counts.total():,} inputs, no failure")


if __name__ == "__main__":
    main(*sys.argv[1:])
