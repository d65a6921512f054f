"""The SIMD float parser gives Python's result, or declines."""

import json
import random
from decimal import Decimal

import numpy as np

from sidstream.core.kernels.json_floats import parse_float_list


def parse_number(text):
    vector = np.zeros(1, np.float32)
    return vector.tobytes() if parse_float_list(np.frombuffer(f"{text}]".encode(), np.uint8), 0, vector) else None


def test_the_parser_reads_only_json_numbers_and_rounds_them_as_python_does():
    rng = random.Random(0)
    parsed_count = 0
    tokens = [*"0019--+..eE /:\t", "", "12345678", "0000000", "999999999", "\x0b", "\xb9", "NaN"]
    for _ in range(60_000):
        text = "".join(rng.choices(tokens, k=rng.randint(1, 6)))
        if result := parse_number(text):
            assert result == np.float32(float(json.loads(text))).tobytes(), text
            parsed_count += 1
    assert parsed_count > 3000


def test_parser_reads_typical_floats_and_declines_rounding_midpoints():
    rng = np.random.default_rng(0)
    for value in np.float32(rng.standard_normal(3000) * 10.0 ** rng.integers(-30, 30, 3000)):
        for text in (repr(float(value)), f"{value:.9E}"):
            assert parse_number(text) == value.tobytes(), text
        midpoint = (Decimal(float(value)) + Decimal(float(np.nextafter(value, np.float32(0))))) / 2
        assert parse_number(f"{midpoint:.20e}") is None


def test_the_parser_reads_plain_fractions_in_the_middle_of_a_text_exactly():
    rng = random.Random(0)
    parsed_count = 0
    for _ in range(20_000):
        value = np.float32(rng.random() * 10 ** -rng.uniform(0, 5))
        midpoint = (Decimal(float(value)) + Decimal(float(np.nextafter(value, np.float32(0))))) / 2
        near_midpoint = midpoint * (1 + Decimal(rng.gauss(0, 1) * 10 ** -rng.uniform(7, 15)))
        text = f"{rng.choice(['', '-'])}{near_midpoint:.{rng.randint(1, 36)}f}{rng.choice(['', '', '', 'e1', 'E-2'])}"
        if result := parse_number(text + " " * 40):
            assert result == np.float32(float(text)).tobytes(), text
            parsed_count += 1
    assert parsed_count > 17_000
    assert [parse_number(text + " " * 40) for text in ("0.", "-0.e1", "0.1x", "0.1.2", "00.1")] == [None] * 5
