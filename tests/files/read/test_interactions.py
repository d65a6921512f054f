import gzip
import json
from datetime import UTC, date, datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sidstream.errors import InvalidInput
from sidstream.files.read import dialect
from sidstream.files.read.interactions.in_memory import load_interactions
from sidstream.files.read.interactions.reader import read_interactions
from sidstream.settings import InteractionsSettings

IDS = ["a", "007", "7", "é"]
# User, item and day, out of order. One item is unknown, and one row has no user.
ROWS = [("u1", "7", 3), ("u2", "é", 2), ("u1", "a", 1), ("u1", "unknown", 2), ("u2", "007", 2), ("", "a", 1)]
USERS, ITEMS, DAYS = map(list, zip(*ROWS, strict=True))
EXPECTED = [[0, 2], [3, 1]]


def get_sequences(matched):
    return sorted(rows.tolist() for rows in np.split(matched.interactions.items, matched.interactions.ends[:-1]))


def format_rows(header, line):
    return header + "".join(line.format(*row) + "\n" for row in ROWS)


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("a.csv", format_rows("user_id,item_id,timestamp\n", "{},{},{}")),
        ("a.csv", format_rows("id,userId,movieId,rating,date\n", "1,{},{},4.5,2026-01-0{}")),
        ("a.txt", format_rows("time;user;sku\n", "2026-01-01T10:00:0{2}+02:00;{0};{1}")),
        ("a.inter", format_rows("user_id:token\titem_id:token\ttimestamp:float\n", "{}\t{}\t{}.0")),
        ("a.jsonl", format_rows("", '{{"reviewerID": "{}", "asin": "{}", "unixReviewTime": {}}}')),
    ],
)
def test_text_tables(tmp_path, name, contents):
    (tmp_path / name).write_text(contents)
    log_lines = []
    matched = read_interactions(tmp_path / name, IDS, InteractionsSettings(), log_lines.append)
    assert get_sequences(matched) == EXPECTED
    assert matched.get_counts() == {
        "matched": 4,
        "users": 2,
        "items": 4,
        "unknown": 1,
        "without_user": 1,
        "without_time": 0,
    }
    assert "times from" in log_lines[0]
    assert "1 with unknown items" in log_lines[1]


@pytest.mark.parametrize(
    "times",
    [DAYS, [date(2026, 1, day) for day in DAYS], [datetime(2026, 1, day, tzinfo=UTC) for day in DAYS]],
)
def test_a_parquet_directory_and_an_in_memory_table(tmp_path, times):
    table = pa.table({"user_id": USERS, "item_id": pa.array(ITEMS).dictionary_encode(), "timestamp": times})
    pq.write_table(table[:3], tmp_path / "part-1.parquet")
    pq.write_table(table[3:], tmp_path / "part-2.parquet")
    assert get_sequences(load_interactions(tmp_path, IDS)) == get_sequences(load_interactions(table, IDS)) == EXPECTED


def test_many_users_match_a_reference_sort():
    users, items, times = np.random.default_rng(0).integers([[3000], [500], [5]], size=(3, 150_000))
    expected = {}
    for row in np.argsort(times, kind="stable"):
        expected.setdefault(users[row], []).append(items[row])
    source = {"user_id": users, "item_id": items, "timestamp": times}
    assert get_sequences(load_interactions(source, list(map(str, range(500))))) == sorted(expected.values())


def test_one_user_per_line_of_any_length(tmp_path):
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(("\ufeffa  7\r\n\né\t007\r" + "unknown 007 " * 500_000).encode()))
    matched = load_interactions(tmp_path / "a.txt.gz", IDS, interactions_format="sequences")
    assert sorted(matched.interactions.lengths) == [2, 2, 500_000]
    assert matched.unknown_count == 500_000


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.csv", "user_id,item_id\nu,x\nu,y\n", "too few interactions match: 0 of 2.*'x', 'y'.*'0', '1'"),
        ("a.csv", "user_id,item_id\n", "too few interactions match"),
        ("a.csv", "user_id,item_id\nu,0\nu,1\n" + "u,x\n" * 100, "too few interactions match: 2 of 102"),
        ("a.csv", "user_id,item_id\nu,1\nu,20\n", "numbered from 1"),
        ("a.csv", "user_id,item_id\nu,1\nv,2\n", "no user has two"),
        ("a.csv", "buyer,item_id\nu,1\n", "no user ids"),
        ("a.csv", "user_id,id\nu,1\n", "no item ids"),
        ("a.csv", "user_id,item_id,timestamp\nu,1,5\nu,2,2026-01-01\n", "line 3 has the time"),
        ("a.csv", "user_id,item_id,ts\nu,1,2026-01-01 10:00Z\nu,2,2026-01-01 09:00\n", "line 3 has the time"),
        ("a.csv", "user_id,item_id,timestamp\nu,1,1.7676E+12\nu,2,1.7676E+12\n", "has rounded 'timestamp'"),
        ("a.csv", "user_id,item_id\n4.20001E+15,1\n4.20001E+15,2\n", "has rounded 'user_id'"),
        ("a.jsonl", '{"user_id": 1, "item_id": [1, 2]}\n' * 2, "--history-column 'item_id'"),
    ],
)
def test_malformed_or_unmatched_interactions_are_rejected(tmp_path, name, contents, message):
    (tmp_path / name).write_text(contents)
    with pytest.raises(InvalidInput, match=f"{name}: .*{message}"):
        load_interactions(tmp_path / name, list(map(str, range(20))))


@pytest.mark.parametrize("source", [5, ["a", "7"], [["a", 7.5]], {"user_id": [1], "item_id": [1, 2]}])
def test_unsupported_objects_are_rejected(source):
    with pytest.raises(InvalidInput, match="interactions"):
        load_interactions(source, IDS)


CATALOG_IDS = [str(index) for index in range(1, 10)]
# Every layout below holds these sequences of item ids.
SEQUENCES = [[3, 1, 2], [5, 4]]
# User, item and day of the month, out of time order.
EVENTS = [(7, 2, 21), (8, 4, 10), (7, 3, 2), (8, 5, 9), (7, 1, 13)]
RATINGS = {"interactions_format": "user,item,rating,timestamp"}
RECBOLE_HEADER = "user_id:token\titem_id_list:token_seq\titem_id:token\n"
HISTORY = {"history_column": "item_id_list"}


def format_events(header, line):
    return header + "".join(line.format(user=user, item=item, day=day) + "\n" for user, item, day in EVENTS)


def read_item_sequences(source, **options):
    return [[row + 1 for row in rows] for rows in get_sequences(load_interactions(source, CATALOG_IDS, **options))]


# Name -> contents, the option that the error names, and the options that read the file.
AMBIGUOUS_FILES = {
    "MovieLens 100K": (
        format_events("", "{user}\t{item}\t4\t8812509{day:02}"),
        "interactions-format",
        RATINGS,
    ),
    "MovieLens 1M": (
        format_events("", "{user}::{item}::3.5::9783007{day:02}"),
        "interactions-format",
        RATINGS,
    ),
    "Amazon 2014": (format_events("", "A{user},{item},5.0,13690944{day:02}"), "interactions-format", RATINGS),
    "Amazon 2018": (
        format_events("", "{item},A{user},5.0,13690944{day:02}"),
        "interactions-format",
        {"interactions_format": "item,user,rating,timestamp"},
    ),
    "Amazon 2023": (
        format_events("", '{{"user_id": "A{user}", "asin": "9", "parent_asin": "{item}", "timestamp": {day}}}'),
        "item-column",
        {"item_column": "parent_asin"},
    ),
    "H&M": (
        format_events("t_dat,customer_id,article_id,price,sales_channel_id\n", "2020-09-{day:02},c{user},{item},0.1,2"),
        "item-column",
        {"item_column": "article_id", "time_column": "t_dat"},
    ),
    "LETTER": (
        '{"7": [3, 1, 2], "8": [5, "4"]}',
        "interactions-format",
        {"interactions_format": "user-sequences"},
    ),
    "JSON lists": (json.dumps(SEQUENCES), "interactions-format", {"interactions_format": "sequences"}),
    "P5": ("8 5 4\n7 3 1 2\n", "interactions-format", {"interactions_format": "user-sequences"}),
    "sequences": ("5 4\n3 1 2\n", "interactions-format", {"interactions_format": "sequences"}),
    "pairs": ("7 3\n8 5\n7 1\n7 2\n8 4\n", "interactions-format", {"interactions_format": "user,item"}),
    "RecBole history": (RECBOLE_HEADER + "7\t3\t1\n8\t5\t4\n7\t3 1\t2\n", "history-column", HISTORY),
    "truncated history": (RECBOLE_HEADER + "7\t3\t1\n7\t1\t2\n8\t5\t4\n", "history-column", HISTORY),
    "descending history": (RECBOLE_HEADER + "7\t1\t2\n7\t3\t1\n8\t5\t4\n", "history-column", HISTORY),
    "JSON history": (
        '{"user": 7, "seen": [3, 1], "item": 2}\n{"user": 8, "seen": [5], "item": 4}\n',
        "history-column",
        {"history_column": "seen"},
    ),
    "history only": ('user,seen\n7,"[3, 1, 2]"\n8,"[5, 4]"\n', "history-column", {"history_column": "seen"}),
    "ignored lists": (
        format_events("user,item,ts,tags\n", "{user},{item},{day},6 7"),
        "history-column",
        {"history_column": "none"},
    ),
    "two user columns": (
        format_events("customer_id,session_id,item,ts\n", "{user},s{day},{item},{day}"),
        "user-column",
        {"user_column": "customer_id"},
    ),
    "guest sessions": (
        format_events("session,user_id,item,ts\n", "{user},NULL,{item},{day}"),
        "user-column",
        {"user_column": "session"},
    ),
    "guest rows": (
        format_events("user,item,ts\nguest,6,1\n\\N,7,1\nguest,8,2\n", "{user},{item},{day}"),
        "anonymous-users",
        {"anonymous_users": "guest,\\N"},
    ),
    "user named Nan": (
        "user,item\nNan,5\nNan,4\nb,3\nb,1\nb,2\n",
        "anonymous-users",
        {"anonymous_users": []},
    ),
    "user 0 is every guest": (
        format_events("user,item,ts\n" + "0,6,1\n" * 70, "{user},{item},{day}"),
        "anonymous-users",
        {"anonymous_users": [0]},
    ),
    "date and unpadded HHMM": (
        "user,item,date,hourmin\n7,2,20220409,100\n7,1,20220408,1000\n7,3,20220408,130\n8,5,20220408,0\n8,4,20220408,0\n",
        "time-column",
        {"time_column": ["date", "hourmin"]},
    ),
    "date and time of day": (
        format_events("user,item,date,zeit\n", "{user},{item},2026-03-01,{day}:05"),
        "time-column",
        {"time_column": "date,zeit"},
    ),
    "unnamed time": (
        format_events("user,item,x\n", "{user},{item},2026-03-{day:02}"),
        "time-column",
        {"time_column": "x"},
    ),
    "position": (
        format_events("user,item,step\n", "{user},{item},{day}"),
        "time-column",
        {"time_column": "step"},
    ),
    "count named times": (
        "user,item,play_times\n7,3,9\n7,1,2\n7,2,5\n8,5,2\n8,4,1\n",
        "time-column",
        {"time_column": "none"},
    ),
    "day first": (
        format_events("user,item,date\n", "{user},{item},{day}/03/2026"),
        "time-format",
        {"time_format": "%d/%m/%Y"},
    ),
    "day first digits": (
        format_events("user,item,date\n", "{user},{item},{day:02}0{item}20{day:02}"),
        "time-column",
        {"time_column": "date", "time_format": "%d%m%Y"},
    ),
    "missing times": (
        format_events("user,item,timestamp\n7,6,\n8,6,NULL\n", "{user},{item},{day}"),
        "skip-missing-times",
        {"skip_missing_times": True},
    ),
}


@pytest.mark.parametrize("name", AMBIGUOUS_FILES)
def test_an_ambiguous_file_is_rejected_with_the_option_that_reads_it(tmp_path, name):
    contents, option, options = AMBIGUOUS_FILES[name]
    path = tmp_path / "log"
    path.write_text(contents)
    with pytest.raises(InvalidInput, match=f"--{option}"):
        load_interactions(path, CATALOG_IDS)
    assert read_item_sequences(path, **options) == SEQUENCES


@pytest.mark.parametrize(
    "time",
    [
        "2026-03-{day:02} 10:00:00 UTC",
        "2026-03-01 10:00:00.{day:02} GMT",
        "2026/3/{day} 9:00",
        "2026.03.{day:02}",
        "202603{day:02}",
    ],
)
def test_unambiguous_times_need_no_option(tmp_path, time):
    (tmp_path / "log.csv").write_text(format_events("user,item,date\n", "{user},{item}," + time))
    assert read_item_sequences(tmp_path / "log.csv") == SEQUENCES


def test_time_columns_sort_across_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(dialect, "BATCH_BYTES", 64)
    (tmp_path / "log.csv").write_text(format_events("user,item,date,time\n", "{user},{item},2026-03-01,{day}:05:00"))
    assert read_item_sequences(tmp_path / "log.csv", time_column="date,time") == SEQUENCES


def test_a_data_frame_takes_the_same_options():
    table = dict(zip(["buyer", "article", "step"], zip(*EVENTS, strict=True), strict=True))
    assert read_item_sequences(table, user_column="buyer", item_column="article", time_column="step") == SEQUENCES


@pytest.mark.parametrize(
    ("contents", "options", "message"),
    [
        (RECBOLE_HEADER + "7\t3 4\t1\n7\t5 6\t2\n", HISTORY, "do not continue each other"),
        ("7,3,5\n7,1,5\n", RATINGS, "names 4 columns"),
        ("7,3,5,1\n7,1,5\n", RATINGS, "line 2 has 3 cells, not 4"),
        ("3 1\n", {"interactions_format": "sequence"}, "interactions_format: .*expected sequences"),
        ("3 1\n", {"interactions_format": "sequences", "time_column": "x"}, "no columns"),
        ('{"7": 3}', {"interactions_format": "user-sequences"}, "object of lists"),
        ("user,item\n7,3\n", {"item_column": "user"}, "'user' twice"),
        ("user,item\n7,3\n", {"time_column": "ts"}, "no column 'ts'.*--time-column"),
        ("user,item\n7,3\n", {"users_column": "user"}, "users_column"),
    ],
)
def test_options_that_do_not_fit_the_file_are_rejected(tmp_path, contents, options, message):
    (tmp_path / "log").write_text(contents)
    with pytest.raises(InvalidInput, match=message):
        load_interactions(tmp_path / "log", CATALOG_IDS, **options)


def test_a_first_row_that_is_taken_for_a_header_is_not_quoted(tmp_path):
    (tmp_path / "log.csv").write_text("alice,soap\nalice,comb\n")
    with pytest.raises(InvalidInput, match="--interactions-format") as error_info:
        load_interactions(tmp_path / "log.csv", ["soap", "comb"])
    assert "alice" not in str(error_info.value)
