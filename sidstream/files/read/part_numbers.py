"""Detect a missing file in a directory of numbered parts."""

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

from sidstream.errors import InvalidInput

# A file with this suffix declares that the part of its number has no rows.
EMPTY_PART_SUFFIX = ".empty"

# As written by Spark, Hadoop, Dask, Arrow, DuckDB, BigQuery and Hugging Face Datasets.
_PART_NAME = re.compile(
    r"(?P<prefix>\D*|.*[-_.](?=\d+(?:-of-|\.empty)))(?P<number>\d+)(?:-of-(?P<total>\d+))?"
    r"(?P<job_id>-(?:tid-|[0-9a-f]{8}-).*|-[0-9a-f]{16}\..*)?(?:\.[A-Za-z]\w*)*"
)
_MAX_REPORTED_NAMES = 5


def check_part_numbers(paths: Iterable[Path]) -> None:
    """Raise InvalidInput, naming the missing parts, if the numbers in the file names have a gap."""
    series: dict[str, list[re.Match[str]]] = defaultdict(list)
    for path in paths:
        # In a directory such as `day=3`, Spark writes a part only for the tasks that have rows of that day.
        if (match := _PART_NAME.fullmatch(path.name)) and not (match["job_id"] and "=" in path.parent.name):
            series[match["prefix"]].append(match)
    for prefix, matches in series.items():
        part_indexes = {int(match["number"]) for match in matches}
        width = min(len(match["number"]) for match in matches)
        total = max(int(match["total"] or 0) for match in matches)
        is_hadoop_style = prefix.startswith("part-") and width == 5
        if total:
            first_index = int(total in part_indexes and 0 not in part_indexes)
        elif is_hadoop_style or 0 in part_indexes:
            first_index = 0
        elif 1 in part_indexes or (prefix.startswith("part") and width < 4):
            first_index = 1
        else:
            # The numbers may be years or dates.
            continue
        expected = range(first_index, max(first_index + total, max(part_indexes) + 1))
        if missing_count := len(expected) - len(part_indexes):
            missing = islice((index for index in expected if index not in part_indexes), _MAX_REPORTED_NAMES)
            names = [f"{prefix}{index:0{width}d}" for index in missing]
            raise InvalidInput(
                f"{missing_count:,} of {len(expected):,} numbered parts are missing ({', '.join(names)}); copy "
                f"the directory again or, for a part that has no rows, create {names[0]}{EMPTY_PART_SUFFIX}"
            )
