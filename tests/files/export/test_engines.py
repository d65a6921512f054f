"""The inference engines' catalogs, --levels and --token-format. Each file is decoded as its engine decodes it."""

import hashlib
import json
from dataclasses import replace
from itertools import chain, pairwise

import numpy as np
import pytest
from click.testing import CliRunner

from sidstream.cli import cli
from sidstream.errors import InvalidInput
from sidstream.files.export.directory import write_export
from sidstream.files.export.formats import DEFAULT_FORMATS, ENGINE_FORMATS, ONEREC_TOKEN_FORMAT
from sidstream.files.export.options import ExportOptions
from sidstream.files.export.series import ExportSeries
from sidstream.files.export.tokens import Vocabulary, format_tokens
from sidstream.files.sid_import import check_deleted_listed
from sidstream.files.sid_table import SidTable, read_sids, write_parquet

CODEBOOK_SIZES = (12, 5, 11, 4)
TOKENS = format_tokens(ONEREC_TOKEN_FORMAT, CODEBOOK_SIZES)


def make_table(seed=0, item_count=400):
    keys = np.random.default_rng(seed).choice(np.prod(CODEBOOK_SIZES), item_count, replace=False)
    sids = np.stack(np.unravel_index(keys, CODEBOOK_SIZES), axis=1).astype(np.int32)
    return SidTable([f"商品{row}" for row in range(item_count)], sids, CODEBOOK_SIZES)


def make_vocabulary(tokens):
    # With 150,000 tokens, the key of a pair of tokens exceeds int32.
    return Vocabulary({token: 150_000 + index for index, token in enumerate(tokens)}, 150_100, "sha256:" + "0" * 64)


def read_json(path):
    return json.loads(path.read_bytes())


def read_vllm_gr_tries(path):
    """Return the sorted triples of each trie, and assert that the redundant arrays and metadata agree with them."""
    content = path.read_bytes()
    payload_offset = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:payload_offset])
    metadata = header.pop("__metadata__")
    arrays = {}
    for name, entry in header.items():
        start, stop = entry["data_offsets"]
        dtype = {"I32": "<i4", "I64": "<i8"}[entry["dtype"]]
        arrays[name] = np.frombuffer(content[payload_offset + start : payload_offset + stop], dtype).tolist()
    vocabulary_size = int(metadata["vocab_size"])
    tries = []
    for trie_id, (start, stop) in enumerate(pairwise(arrays["first_token_offsets"])):
        tries.append([])
        for first in arrays["first_token_ids"][start:stop]:
            row = trie_id * vocabulary_size + first
            for pair in range(*arrays["prefix1_offsets"][row : row + 2]):
                second = arrays["prefix1_values"][pair]
                assert arrays["prefix1_pair_keys"][pair] == row * vocabulary_size + second
                third_tokens = arrays["prefix2_values"][slice(*arrays["prefix2_value_offsets"][pair : pair + 2])]
                tries[-1] += [(first, second, third) for third in third_tokens]
    assert int(metadata["trie_count"]) == len(tries)
    assert int(metadata["max_prefix1_degree"]) == np.diff(arrays["prefix1_offsets"]).max()
    assert int(metadata["max_prefix2_degree"]) == np.diff(arrays["prefix2_value_offsets"]).max()
    return tries


def get_token_ids(vocabulary, sid):
    return tuple(vocabulary.token_ids[TOKENS[level][code]] for level, code in enumerate(sid))


def test_flashrec_reaches_every_item_through_the_tokens_in_their_file_order(tmp_path):
    table = make_table()
    write_export(table, tmp_path, ["flashrec", "index-json"])
    tokens = read_json(tmp_path / "tokens.json")
    assert tokens[28:] == ["<|sid_begin|>", "<|sid_end|>"]
    decoded = {}
    for key, item_ids in read_json(tmp_path / "flashrec.json").items():
        first, second, third = map(int, key.split(","))
        for item_id in item_ids:
            decoded[item_id] = [tokens[first], tokens[12 + second], tokens[17 + third]]
    expected = [[f"<s_a_{a}>", f"<s_b_{b}>", f"<s_c_{c}>"] for a, b, c, _ in table.sids.tolist()]
    assert decoded == dict(zip(table.item_ids, expected, strict=True)) == read_json(tmp_path / "index.json")


@pytest.mark.parametrize("seed", range(3))
def test_vllm_gr_has_one_trie_for_each_filter_and_a_constant_token_range(tmp_path, seed):
    rng = np.random.default_rng(seed)
    table = make_table(seed)
    vocabulary = make_vocabulary(rng.permutation(list(chain(*TOKENS[:3]))).tolist())
    masks = rng.random((2, 400)) < [[0.5], [0.02]]
    write_export(table, tmp_path, ["vllm-gr"], options=ExportOptions(vocabulary=vocabulary), filter_masks=masks)
    *tries, window_trie = read_vllm_gr_tries(tmp_path / "table.safetensors")
    assert tries == [sorted({get_token_ids(vocabulary, sid) for sid in table.sids[mask, :3]}) for mask in masks]
    assert (np.min(window_trie), np.max(window_trie)) == (150_000, 150_027)
    digest = hashlib.sha256((tmp_path / "table.safetensors").read_bytes()).hexdigest()
    digests = read_json(tmp_path / "vllm_gr.json")["digests"]
    assert digests == {"artifact": f"sha256:{digest}", "tokenizer": vocabulary.digest}
    assert read_sids(tmp_path).item_ids == np.array(table.item_ids)[masks.any(axis=0)].tolist()


@pytest.mark.parametrize("levels", [None, 2])
def test_nvidia_lists_the_token_ids_of_each_item(tmp_path, levels):
    table = make_table()
    vocabulary = make_vocabulary(sorted(chain(*TOKENS)))
    write_export(table, tmp_path, ["nvidia-sid-gr"], options=ExportOptions(levels, vocabulary=vocabulary))
    assert list(map(json.loads, (tmp_path / "nvidia_sid_gr.jsonl").read_bytes().splitlines())) == [
        {"item_id": item_id, "token_ids": list(get_token_ids(vocabulary, sid[:levels]))}
        for item_id, sid in zip(table.item_ids, table.sids, strict=True)
    ]


def test_levels_truncates_every_format_but_parquet(tmp_path):
    table = make_table()
    manifest = write_export(table, tmp_path, DEFAULT_FORMATS, options=ExportOptions(2, "<|{level_index}:{code}|>"))
    assert (manifest["levels"], manifest["codebook_sizes"]) == (2, list(CODEBOOK_SIZES))
    assert read_sids(tmp_path).sids.tolist() == table.sids.tolist()
    prefixes = table.sids[:, :2].tolist()
    assert [read_sids(tmp_path / name).sids.tolist() for name in ("sids.jsonl", "sids.csv")] == [prefixes] * 2
    assert np.load(tmp_path / "static_sids.npy").tolist() == sorted(prefixes)
    assert list(read_json(tmp_path / "index.json").values()) == [[f"<|0:{a}|>", f"<|1:{b}|>"] for a, b in prefixes]
    assert read_json(tmp_path / "tokens.json")[9:13] == ["<|0:9|>", "<|0:10|>", "<|0:11|>", "<|1:0|>"]


def test_a_filtered_export_keeps_row_ids_and_cannot_start_an_index(tmp_path):
    write_export(make_table(), tmp_path, [], filter_masks=np.arange(400)[None] % 100 == 7)
    table = read_sids(tmp_path)
    assert (table.rows.tolist(), table.row_count) == ([7, 107, 207, 307], 400)
    with pytest.raises(InvalidInput, match="--where"):
        check_deleted_listed(table)


NUMERIC_VOCABULARY = make_vocabulary(chain(*TOKENS))


@pytest.mark.parametrize(
    ("format_name", "options", "message"),
    [
        ("flashrec", ExportOptions(4), "exactly 3 levels"),
        ("csv", ExportOptions(5), "from 1 to 4"),
        ("nvidia-sid-gr", ExportOptions(), "needs --tokenizer"),
        ("vllm-gr", ExportOptions(vocabulary=replace(NUMERIC_VOCABULARY, model_size=None)), "config.json"),
        ("vllm-gr", ExportOptions(vocabulary=replace(NUMERIC_VOCABULARY, model_size=150_027)), "vocab_size 150027"),
        ("vllm-gr", ExportOptions(vocabulary=make_vocabulary(chain(*TOKENS[:2]))), "lacks the token '<s_c_0>'"),
        ("vllm-gr", ExportOptions(vocabulary=make_vocabulary(["<a_0>", "<s_a_0>"])), "choose with --token-format"),
        ("flashrec", ExportOptions(vocabulary=make_vocabulary(sorted(chain(*TOKENS)))), "consecutive token ids"),
        ("flashrec", ExportOptions(vocabulary=make_vocabulary(chain(*TOKENS[::-1]))), "<s_b_0>"),
        *(
            ("index-json", ExportOptions(token_format=token_format), "distinct token")
            for token_format in ("", "<{code}>", "<{level}>", "{level}{code.real}", "{level}{code}{")
        ),
    ],
)
def test_options_that_an_engine_would_misread_are_rejected(tmp_path, format_name, options, message):
    with pytest.raises(InvalidInput, match=message):
        write_export(make_table(), tmp_path / "out", [format_name], options=options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("format_name", ENGINE_FORMATS)
def test_an_empty_catalog_is_rejected(tmp_path, format_name):
    options = ExportOptions(vocabulary=NUMERIC_VOCABULARY)
    with pytest.raises(InvalidInput, match="no item"):
        write_export(make_table(), tmp_path, [format_name], options=options, filter_masks=np.zeros((1, 400), bool))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("FILE --where in_stock", "invalid JSON"),
        ("FILE --where null", "JSON object"),
        ('FILE --where {"in_stock":true}', "in_stock"),
        ("FILE --where {} --where {}", "only --format vllm-gr"),
        ("FILE --where {} --include-deleted", "not both"),
        ("FILE --keep 3", "need --follow"),
        ("--follow", "needs --version"),
        ("--follow --version 1 --format grid", "--follow or --format grid"),
    ],
)
def test_invalid_arguments_are_named(tmp_path, arguments, message):
    write_parquet(make_table(), path := tmp_path / "sids.parquet")
    arguments = [str(path) if argument == "FILE" else argument for argument in arguments.split()]
    result = CliRunner().invoke(cli, ["export", "-o", str(tmp_path / "out"), *arguments], catch_exceptions=False)
    assert result.exit_code
    assert message in result.output


def publish_export(series, item_count, is_interrupted=False):
    with series.publish_directory() as directory:
        write_export(make_table(item_count=item_count), directory, [])
        if is_interrupted:
            raise KeyboardInterrupt


def test_a_series_shows_only_complete_exports_in_increasing_order(tmp_path):
    with ExportSeries(tmp_path, keep_count=3) as series:
        with pytest.raises(InvalidInput, match="another `export --follow`"):
            ExportSeries(tmp_path, keep_count=3)
        for item_count in range(1, 5):
            publish_export(series, item_count)
        with pytest.raises(KeyboardInterrupt):
            publish_export(series, 99, is_interrupted=True)
    assert len(read_sids(tmp_path / "current").item_ids) == 4
    with ExportSeries(tmp_path, keep_count=3) as series:
        publish_export(series, 5)
    exports = sorted(tmp_path.glob("trie_*"))
    assert [len(read_sids(path).item_ids) for path in exports] == [3, 4, 5]
    assert all((path / "_SUCCESS").exists() for path in exports)
    assert (tmp_path / "current").resolve() == exports[-1]
    with pytest.raises(InvalidInput, match="not from `export --follow`"):
        ExportSeries(exports[-1], keep_count=3)
