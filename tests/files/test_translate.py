"""Translation of history files."""

import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sidstream.errors import InvalidInput
from sidstream.files.translate import delimited, json_file, parquet
from sidstream.files.translate.fields import FieldTranslator
from sidstream.files.translate.rewrite import rewrite_histories
from sidstream.files.translate.text import TextTranslator
from sidstream.files.translate.translator import SidTranslator
from sidstream.serde.sid import StandIn

OLD_SIDS = [[1, 20, 3], [4, 5, 0], [1, 20, 3]]
NEW_SIDS = [[10, 2, 3], [1, 20, 3], [10, 2, 3]]
COUNTERPARTS = {
    **{tuple(old): tuple(new) for old, new in zip(OLD_SIDS, NEW_SIDS, strict=True)},
    **{(2, 2, code): (3, 3, code) for code in range(10)},
    (7, 7, 7): StandIn((1, 20, 3)),
    (0, 0, 0): (8, 8, 8),
}


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(json_file, "_BATCH_BYTES", 500)
    monkeypatch.setattr(delimited, "_BATCH_ROWS", 7)
    monkeypatch.setattr(parquet, "_BATCH_ROWS", 2)


def translate_file(path, *field_patterns, output_name="out", ignore_patterns=(), notes=None, **options):
    translator = SidTranslator(lambda sids: list(map(COUNTERPARTS.get, sids)), (32, 32, 32), **options)
    fields = FieldTranslator(translator, field_patterns, ignore_patterns)
    rewrite_histories(path, path.with_name(output_name), fields, ([] if notes is None else notes).append)
    return path.with_name(output_name)


def translate_text(path, text, *field_patterns, **options):
    path.write_bytes(text.encode())
    return translate_file(path, *field_patterns, **options).read_bytes().decode()


def format_tokens(sid, prefix=""):
    return [f"<{prefix}{letter}_{code}>" for letter, code in zip("abc", sid, strict=True)]


def format_prompt(sids, prefix=""):
    return "".join(f"<|sid_begin|>{''.join(format_tokens(sid, prefix))}<|sid_end|>" for sid in sids)


def format_dashes(sid):
    return "-".join(map(str, sid))


def format_numpy(sids):
    return str(sids).replace("],", "]\n").replace(",", " ")


def flatten_sids(sids):
    return [code for sid in sids for code in sid]


HISTORY_FORMS = {
    "nested": lambda sids: sids,
    "flat": flatten_sids,
    "padded on both sides": lambda sids: [-100, *flatten_sids(sids), -1, -1, None],
    "nested and padded": lambda sids: [*sids, [-1, -1, -1], None, []],
    "dashes": lambda sids: [*map(format_dashes, sids), "<pad>", -1],
    "after escapes": lambda sids: "bought\n{}\té{}\u2028{}.".format(*map(format_dashes, sids)),
    "flat text": lambda sids: ",".join(map(str, [*flatten_sids(sids), -1])),
    "NumPy": lambda sids: f"array({sids}, dtype=int32) {format_numpy(sids)}",
    "tokens": lambda sids: list(map(format_tokens, sids)),
    "flat tokens": lambda sids: ["<s>", *flatten_sids(map(format_tokens, sids))],
    "OpenOneRec": lambda sids: f"Top 10 after\n{format_prompt(sids, 's_')}?",
    "objects": lambda sids: [{"sid": sid} for sid in sids],
}


@pytest.mark.parametrize("form", HISTORY_FORMS)
def test_only_the_named_json_field_changes(tmp_path, form):
    def format_line(sids):
        history = json.dumps(HISTORY_FORMS[form](sids), ensure_ascii=False)
        other_fields = f'"app_version": [4, 5, 0], "day": "1-20-3", "price": 1.10, "id": {10**30}'
        return f'{{"user": {{"history": {history}}}, {other_fields}}}\n'

    notes = []
    result = translate_text(tmp_path / "in.jsonl", format_line(OLD_SIDS) * 20, "user.history", notes=notes)
    assert result == format_line(NEW_SIDS) * 20
    assert "left 'app_version' unchanged" in notes[1]


def test_rows_of_one_field_may_have_different_forms(tmp_path):
    def format_lines(sids):
        return "".join(json.dumps({"history": form(sids)}) + "\n" for form in HISTORY_FORMS.values())

    result = translate_text(tmp_path / "in.jsonl", format_lines(OLD_SIDS), "history")
    assert list(map(json.loads, result.split("\n")[:-1])) == list(map(json.loads, format_lines(NEW_SIDS).splitlines()))


@pytest.mark.parametrize("user_count", [2, 300])
def test_a_json_document_keyed_by_user(tmp_path, user_count):
    def make_document(sids):
        return {f"user{index}": {"history": sids, "age": 30} for index in range(user_count)}

    result = translate_text(tmp_path / "in.json", json.dumps(make_document(OLD_SIDS), indent=1), "*.history")
    assert json.loads(result) == make_document(NEW_SIDS)


@pytest.mark.parametrize("prefix", ["", "s_"])
def test_tokens_are_found_without_a_field(tmp_path, prefix):
    def make_record(sids):
        return {"messages": [{"content": f"On 2024-11-15:\n{format_prompt(sids, prefix)}"}], "scores": [0.5]}

    # Go's encoder escapes angle brackets.
    escaped = json.dumps(make_record(OLD_SIDS)).replace("<", "\\u003c")
    assert json.loads(translate_text(tmp_path / "in.jsonl", escaped)) == make_record(NEW_SIDS)
    (path := tmp_path / "in.txt.gz").write_bytes(gzip.compress(f"{format_prompt(OLD_SIDS, prefix)}\r\n".encode()))
    result = gzip.decompress(translate_file(path, output_name="out.gz").read_bytes())
    assert result.decode() == f"{format_prompt(NEW_SIDS, prefix)}\r\n"


@pytest.mark.parametrize("delimiter", ",\t;|")
def test_csv_keeps_every_other_byte(tmp_path, delimiter):
    def format_table(sids):
        rows = [
            ['"say ""4-5-0"""', f'"{format_numpy(sids)}"', '""', format_dashes(sids[0])],
            ['5" disk', '"{}"'.format(json.dumps(format_tokens(sids[1])).replace('"', '""')), "", ""],
            [],
        ]
        lines = [["Export of history"], ["note", "history", "empty", "next"], *rows * 5]
        return "\ufeff" + "\r\n".join(map(delimiter.join, lines))

    assert translate_text(tmp_path / "in.csv", format_table(OLD_SIDS), "history", "next") == format_table(NEW_SIDS)


def test_columns_without_a_header_are_named_by_number(tmp_path):
    path = tmp_path / "in.txt"
    assert translate_text(path, "u1\t1-20-3\t17\n", "2") == "u1\t10-2-3\t17\n"
    assert translate_text(path, "7 1-20-3 4-5-0\n8 4-5-0", "2-") == "7 10-2-3 1-20-3\n8 1-20-3"
    assert translate_text(path, "1 20 3 4 5 0\n", "*") == "10 2 3 1 20 3\n"


@pytest.mark.parametrize("encode", [list, str])
def test_padding_that_is_not_negative_must_be_stated(tmp_path, encode):
    def translate_history(codes, **options):
        text = json.dumps({"history": encode(codes)})
        return json.loads(translate_text(tmp_path / "in.json", text, "history", **options))["history"]

    for codes in ([0] * 6, [32] * 4):
        with pytest.raises(InvalidInput, match=r"--padding|not made of SIDs"):
            translate_history([4, 5, 0, *codes])
        assert translate_history([4, 5, 0, *codes], padding=codes[0]) == encode([1, 20, 3, *codes])
    assert translate_history([0] * 6, padding=-1) == encode([8] * 6)


MANY_SIDS = [[2, 2, code] for code in range(10)]


@pytest.mark.parametrize(
    ("record", "field_patterns", "message"),
    [
        ({"a": "1-20-3 9-9-9"}, ["a"], r"no counterpart \('9-9-9'\).*--stand-ins"),
        ({"a": "<a_1><b_20><c_99>"}, [], "does not fit"),
        ({"a": "<a_1><b_20><c_3><a_4><b_5>"}, [], "<a_4> .* not part of a whole SID"),
        ({"a": "<a_1><b_20><c_3>", "b": "&lt;a_1&gt;&lt;b_20&gt;&lt;c_3&gt;"}, [], "field 'b'"),
        ({"a": "<a_1><b_20><c_3>", "b": {"<a_1><b_20><c_3>": 1}}, [], "keys are not translated"),
        ({"a": "<a_1><b_20><c_3> 4-5-0"}, ["a"], "both tokens and numbers"),
        ({"a": "1-20-3 4-5"}, ["a"], "the number 4 .* not part of an SID"),
        ({"a": ["1-20-3", "x4-5-0"]}, ["a"], "not part of an SID"),
        ({"a": [[1, 20, 3], [4, 5]]}, ["a"], r"\[4, 5\] is not made of SIDs"),
        ({"a": [1, 20, -1, 3]}, ["a"], "not made of SIDs"),
        ({"a": [[1, 20, 3], [4.0, 5.0, 0.0]]}, ["a"], "lists of integers"),
        ({"a": [1, 20, 10**30]}, ["a"], "too large"),
        ({"a": OLD_SIDS}, ["a", "typo"], "--field 'typo' names no field.*'a'"),
        ({"a": OLD_SIDS}, [], "'a' are SIDs of the --from version.*--field"),
        ({"a": "<a_1><b_20><c_3>", "next": [4, 5, 0]}, [], "'next' are SIDs"),
        ({"a": OLD_SIDS, "next": MANY_SIDS}, ["a"], "'next' are SIDs.*--ignore"),
        ({"a": "<a_1><b_20><c_3>", "next": [4.0, 5.0, 0.0]}, [], "'next' are SIDs"),
        ({"a": "hello"}, [], "holds no SIDs"),
    ],
)
def test_a_file_that_cannot_be_fully_translated_is_rejected(tmp_path, record, field_patterns, message):
    with pytest.raises(InvalidInput, match=message):
        translate_text(path := tmp_path / "in.jsonl", json.dumps(record), *field_patterns)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("in.jsonl", '{"a": "1-20-3"}\n\n' * 50 + '{"a": "1-', "line 101 is not valid JSON"),
        ("in.csv", "a,b\n[1, 20, 3],x\n", "line 2 has 4 cells"),
        ("in.csv", 'a,b\n"1-20-3,x\n', "not valid CSV"),
        ("in.csv", "7,1-20-3\n", "--field 2"),
    ],
)
def test_a_malformed_file_is_rejected(tmp_path, name, text, message):
    with pytest.raises(InvalidInput, match=message):
        translate_text(tmp_path / name, text, "a")


def test_an_ignored_field_is_unchanged(tmp_path):
    record = {"a": OLD_SIDS, "old": {"sids": MANY_SIDS, "prefix": "<a_1>"}}
    result = translate_text(tmp_path / "in.json", json.dumps(record), "a", ignore_patterns=["old"])
    assert json.loads(result) == record | {"a": NEW_SIDS}


def test_fallback_and_missing_sids_are_listed(tmp_path):
    text = json.dumps({"a": "7-7-7 9-9-9 1-20-3", "b": [[9, 9, 9], [9, 9, 9, 4, 5, 0]], "c": ["9-9-9", "4-5-0"]})
    result = translate_text(path := tmp_path / "in.json", text, "a", "b", "c", placeholder="?")
    assert json.loads(result) == {
        "a": "1-20-3 ? 10-2-3",
        "b": [None, [None, None, None, 1, 20, 3]],
        "c": ["?", "1-20-3"],
    }
    assert json.loads((tmp_path / "out.stand-ins.json").read_text()) == {"7-7-7": "1-20-3", "9-9-9": None}
    with pytest.raises(InvalidInput, match="another output"):
        translate_file(path, output_name=path.name)


def make_table(sids):
    prompt = format_prompt(sids)
    return pa.table(
        {
            "user": ["a", "b", None],
            "app_version": [[4, 5, 0], [], [1, 20, 3]],
            "history": pa.array([sids, None, [None, sids[0]]], pa.list_(pa.list_(pa.int16()))),
            "target": pa.array(sids, pa.list_(pa.int32(), 3)),
            "padded": [[*sids[0], *[-1] * 6], [], None],
            "texts": [list(map(format_dashes, sids)), [None], []],
            "events": [[{"sid": sids[0], "time": 5}], [None], None],
            "prompt": pa.array([None, "é", prompt]).dictionary_encode(),
            "tokens": [format_tokens(sids[0]), None, []],
            "binary": [prompt.encode(), None, b""],
            "weights": [[0.5, None], None, [float("inf")]],
            "image": [b"\xff", None, b""],
            "map": pa.array([[("key", prompt)], None, [("other", prompt)]], pa.map_(pa.string(), pa.string())),
        }
    )


def test_parquet_keeps_its_types_and_other_columns(tmp_path):
    pq.write_table(make_table(OLD_SIDS), path := tmp_path / "in")
    result = pq.read_table(translate_file(path, "history", "target", "padded", "texts", "events.sid"))
    assert result.to_pylist() == make_table(NEW_SIDS).to_pylist()
    assert result.schema == pq.read_schema(path)
    with pytest.raises(InvalidInput, match=r"'history', 'target', 'padded', 'texts', 'events\.sid' are SIDs"):
        translate_file(path)
    with pytest.raises(InvalidInput, match=r"field 'events\.time'"):
        translate_file(path, "events")


@pytest.mark.parametrize("level_count", [2, 4, 6])
def test_any_number_of_levels_and_digits(level_count):
    translator = TextTranslator(SidTranslator(lambda sids: [sid[::-1] for sid in sids], (65_536,) * level_count))
    sid = [65_535, 0, 1000, 99, 7, 100][:level_count]
    assert translator.translate_texts([format_dashes(sid)], numeric=True) == (
        [format_dashes(sid[::-1])],
        True,
    )
