"""The example and its page, each in a process of its own, since they start servers and set variables."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]

PAGE_CHECKS = """
new = set(shop.new_ids)
assert [len(dict(pairs)) for pairs in (before, after, anywhere, in_germany)] == [10] * 4
assert not new & set(dict(before)) and new & set(dict(after))
assert not set(history) & {*dict(before), *dict(after), *items}
assert after[0][0] not in {*dict(anywhere), *dict(in_germany), *items}
assert all(item in germany for item, _ in in_germany) and not all(item in germany for item, _ in anywhere)
assert len(set(items)) == 20
assert (batch.item(sid, 0), trie.item(sid)) == (None, "sku7")
"""


def run_python(tmp_path, monkeypatch, *arguments):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    result = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert not list(tmp_path.glob("sidstream-*"))
    return result.stdout


def test_the_page_runs_as_written(tmp_path, monkeypatch):
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs" / "decoding.md").read_text(), re.M | re.S)
    run_python(tmp_path, monkeypatch, "-c", "\n".join([*blocks, PAGE_CHECKS]))


def test_the_example_recommends_relevant_cold_start_items(tmp_path, monkeypatch):
    output = run_python(tmp_path, monkeypatch, "-m", "examples.new_items")
    without_ranker, with_ranker = (
        list(map(int, counts)) for counts in re.findall(r"(\d+) of (\d+) new items, (\d+) of (\d+)", output)
    )
    assert without_ranker[2] > 0.1 * without_ranker[3], "chance is under 1%"
    assert with_ranker[0] > max(3 * without_ranker[0], 0.2 * with_ranker[1])
    in_stock = output.partition("\n6.")[2].splitlines()[1:]
    assert len(in_stock) == 10
    assert not any(re.search(r"\b(red|blue|green)\b", line) for line in in_stock)
