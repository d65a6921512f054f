"""`sidstream report`, read in real Chromium."""

import csv
import json
from collections import Counter

import numpy as np
import pytest
from click.testing import CliRunner
from playwright.sync_api import expect, sync_playwright

from sidstream.cli import cli
from sidstream.files.sid_table import SidTable, write_parquet
from sidstream.quality.metrics import evaluate
from sidstream.quality.report import compute_random_baseline
from sidstream.quality.report.outline import build_outline
from tests.catalogs import make_blobs
from tests.deploy.programs import require_program
from tests.deployment import make_item_ids

HOSTILE = [
    "<img src=x onerror='window.ran=1'>",
    "</script><script>window.ran=1</script>",
    "<a href='other.html'>link</a> <b>bold</b>",
    "&lt; &amp; %{label} $x$ ${name} 茶壶",
]


@pytest.fixture(scope="module")
def browser():
    path = require_program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def open_page(browser):
    """Open a page, and fail the test if it requests any other resource or logs an error."""
    errors, pages = [], []

    def open_report(path, width=1360, height=960, **options):
        page = browser.new_page(viewport={"width": width, "height": height}, offline=True, **options)
        pages.append(page)
        page.on("request", lambda sent: sent.url.partition("#")[0] == path.as_uri() or errors.append(sent.url))
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(path.as_uri())
        page.wait_for_selector("body[data-ready]")
        return page

    yield open_report
    for page in pages:
        page.close()
    assert not errors


def run_report(*arguments, code=0):
    result = CliRunner().invoke(cli, ["report", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output if code else result.stdout


def write_sid_file(path, ids, sids, sizes=None):
    write_parquet(SidTable(ids, np.array(sids, np.int32), sizes), path)
    return path


def write_titled_report(directory, rows, *options):
    """A report of (id, SID, title) rows."""
    ids, sids, titles = zip(*rows, strict=True)
    with (directory / "titles.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("item_id", "title"), *zip(ids, titles, strict=True)])
    source = write_sid_file(directory / "sids.parquet", list(ids), sids)
    run_report(source, "-o", directory / "report.html", "--titles", directory / "titles.csv", *options)
    return directory / "report.html"


def expect_prefix(page, prefix):
    expect(page.locator("#path b")).to_have_text(prefix)


def zoom_into(page, prefix):
    page.locator("#tree").get_by_text(prefix, exact=True).click()
    expect_prefix(page, prefix)


def search_names(page, query):
    """The names that a search lists."""
    page.fill("#query", query)
    return page.locator("#listed .name").all_text_contents()


def read_cells(page, section):
    rows = page.locator(f"#{section} tr:has(td)").all()
    return [[" ".join(cell.split()) for cell in row.locator("td").all_inner_texts()] for row in rows]


def read_plot_values(page, chart, axis):
    return page.evaluate(
        "([id, axis]) => Object.fromEntries(document.getElementById(id).data.map(t => [t.name ?? '', t[axis]]))",
        [chart, axis],
    )


def test_clicks_lead_down_to_the_items_and_back(tmp_path, open_page):
    sids = [(a, b, c) for a in (3, 7, 12) for b in range(a) for c in range(2 + b % 2)]
    ids, moved = make_item_ids(len(sids)), [(a, b + (a == 3), c) for a, b, c in sids]
    np.save(tmp_path / "vectors.npy", make_blobs(len(sids))[0])
    (tmp_path / "ids.txt").write_text("\n".join(ids))
    (tmp_path / "titles.txt").write_text("".join(f"thing {a} {b} {c}\n" for a, b, c in sids))
    run_report(
        *(write_sid_file(tmp_path / "new.parquet", ids, sids, (16, 16, 8)), "-o", tmp_path / "report.html"),
        *("--embeddings", tmp_path / "vectors.npy", "--ids", tmp_path / "ids.txt"),
        *("--titles", tmp_path / "titles.txt"),
        *("--against", write_sid_file(tmp_path / "old.parquet", ids[::-1], moved[::-1])),
    )
    page = open_page(tmp_path / "report.html")

    assert page.locator("dd").all_inner_texts() == ["54", "22", "3", "16 · 16 · 8", "0"]
    assert read_plot_values(page, "sizes", "y") == {"": [0, 12, 10]}
    assert "54 of 2,048 possible SIDs are taken: 2.6%." in page.inner_text("#capacity")
    assert read_cells(page, "capacity") == [
        ["1", "3 at the top", "13 of 16", "3.0", "3"],
        ["2", "12 under 12", "4 of 16", "7.3", "12"],
        ["3", "3 under 3-1", "5 of 8", "2.5", "3"],
    ]
    assert read_plot_values(page, "churn", "y") == {"against old.parquet": [0, 7 / 54, 7 / 54]}
    *_, entropy, cosine, silhouette, neighbors = read_cells(page, "quality")
    assert entropy[3].endswith("even use of 8: 3.00")
    assert all("random: " in row[2] and row[3] == "-" for row in (cosine, silhouette))
    # 24 items have one other item in their cluster, and 30 have two.
    assert neighbors[2].endswith(f"random: {84 / 54 / 53:.1%} most that fit: {84 / 54 / 10:.1%}")

    zoom_into(page, "7")
    expect(page.locator("#listed-heading")).to_have_text("10 of 17 items")
    zoom_into(page, "7-5")
    expected = [f"thing 7 5 {c}SID 7-5-{c} · item id {ids[sids.index((7, 5, c))]}" for c in range(3)]
    expect(page.locator("#tree a")).to_have_text(expected)
    page.get_by_role("link", name="All items").click()
    expect(page.locator("#listed-heading")).to_have_text("10 of 54 items")
    page.locator("#capacity").get_by_role("link", name="3-1").click()
    expect_prefix(page, "3-1")


def test_the_random_baselines_are_what_shuffled_sids_score():
    vectors = make_blobs(900)[0] + 0.1
    sids = np.array([(n // 90, n // 3 % 30, n % 3) for n in range(900)], np.int32)
    baseline = compute_random_baseline(vectors, sids, 900)
    shuffled = evaluate(vectors, np.random.default_rng(5).permutation(sids))
    assert baseline.cosine_similarity == pytest.approx(shuffled[0].cosine_similarity, abs=0.01)
    assert baseline.silhouettes == pytest.approx([depth.silhouette for depth in shuffled], abs=0.04)


SHOP = [
    ("7", (1, 0, 0), "Shattered Glass OPI, Coloured"),
    ("007", (1, 0, 1), "OPI Red Shatter Crackle"),
    ("SKU-9 &#=", (1, 4, 0), "L'Oréal  Paris\nred"),
    ("İ2", (7, 2, 0), "中国茶壶"),
    ("bare", (7, 2, 5), ""),
]


def test_search_finds_titles_ids_and_sids(tmp_path, open_page):
    page = open_page(write_titled_report(tmp_path, SHOP))
    glass, opi, paris, teapot = SHOP[0][2], SHOP[1][2], "L'Oréal Paris red", SHOP[3][2]
    expected = {
        "shatter  RED opi": [opi, glass],
        "loreal": [paris],
        "茶壶": [teapot],
        "007": [opi],
        "sku-9": [paris],
        "İ2": [teapot],
        "bare": ["item id bare"],
        "1-0-1": [opi],
        "SID 1-0-1": [opi],
        "sid: [1, 0, 1]": [opi],
        "item id 007": [opi],
        "SID 1-0-1 · item id 007": [opi],
        '["<s_a_1>", "<s_b_0>", "<s_c_1>"]': [opi],
        '"opi red"': [opi, glass],
        "“Red Shatter”": [opi, glass],
        '""': [],
        "[1, 4, 0]": [paris],
        "<a_7><b_2><c_5>": ["item id bare"],
        # The item with that id, the prefix, and an id that contains it.
        "7": [glass, teapot, opi],
        "1-0-2": [],
        "1-2-0": [],
        "1-0-0-0": [],
        "crackle paris": [],
        ".*": [],
    }
    assert {query: search_names(page, query) for query in expected} == expected
    assert page.inner_text("#listed-heading") == "Nothing found"
    assert len(search_names(page, "")) == len(SHOP)


def test_the_best_match_comes_first_and_is_in_view(tmp_path, open_page):
    long_title = " ".join(f"word{number}" for number in range(60))
    titles = [f"Tea Green Pot Set number {number}" for number in range(1100)]
    titles += ["Pot Green Tea", "A very large Green Tea Pot for guests", "Green Tea Pots", "green tea pot"]
    titles += [long_title.replace("word30 ", ""), long_title, '12" Pan Lid', '12" Pan', "12"]
    rows = [(f"sku{row}", (row // 40, row % 40), title) for row, title in enumerate(titles)]
    page = open_page(write_titled_report(tmp_path, rows))
    expected = ["green tea pot", "Green Tea Pots", "A very large Green Tea Pot for guests", "Pot Green Tea"]
    for query in ("Green Tea Pot", '"green  tea pot"'):
        assert search_names(page, query)[:4] == expected
        expect(page.locator("#listed a").first).to_be_in_viewport(ratio=1)
        page.locator("#listed button").scroll_into_view_if_needed()
    assert search_names(page, long_title)[0] == long_title[:300]
    assert search_names(page, '12" pan') == ['12" Pan', '12" Pan Lid']
    assert search_names(page, "12")[0] == "12"


def test_churn_gives_the_counts_changed_and_compared(tmp_path, open_page):
    sids = [(row // 100, row % 100) for row in range(6000)]
    source = write_sid_file(tmp_path / "new.parquet", make_item_ids(6000), sids)
    for other_ids, other_sids, expected in (
        (make_item_ids(6000), [(99, 0), (0, 101), *sids[2:]], ["2 of 6,000 compared SIDs changed (under 0.1%)"]),
        (
            [*make_item_ids(4), "other"],
            sids[:5],
            ["0 of 4 compared SIDs changed", "5,996 items only in this report, and 1 only in old.parquet"],
        ),
    ):
        against = write_sid_file(tmp_path / "old.parquet", other_ids, other_sids)
        run_report(source, "-o", tmp_path / "report.html", "--against", against)
        page = open_page(tmp_path / "report.html")
        text = page.inner_text("section:has(#churn)")
        assert all(phrase in text for phrase in expected), text
        assert page.locator("#churn .bartext").all_text_contents() == (["1", "2"] if len(expected) == 1 else ["0", "0"])


def make_deep_report(directory):
    """Return the path of a report with four levels and one shared SID."""
    sids = [*np.ndindex(5, 3, 3, 14), (4, 2, 2, 13)]
    return write_titled_report(directory, [(f"sku{row}", sid, f"Product {row}") for row, sid in enumerate(sids)])


def test_a_narrow_window_shows_every_table_cell_and_the_chosen_item(tmp_path, open_page):
    page = open_page(make_deep_report(tmp_path), width=390, height=660)
    right_edges = page.locator("td").evaluate_all("all => all.map(cell => cell.getBoundingClientRect().right)")
    assert max(right_edges) <= page.evaluate("document.documentElement.scrollWidth") == 390
    for query, prefix in (("Product 27", "0-0-1"), ("sku42", "0-1-0")):
        search_names(page, query)
        expect(page.locator("#listed a").first).to_be_in_viewport(ratio=0.99)
        page.press("#query", "Enter")
        expect_prefix(page, prefix)
        expect(page.locator("#tree [aria-current]")).to_be_in_viewport(ratio=0.99)


def test_the_mouse_and_arrow_keys_do_what_the_hints_say(tmp_path, open_page):
    page = open_page(make_deep_report(tmp_path), height=600)
    page.keyboard.press("ArrowRight")
    page.keyboard.press("ArrowRight")
    expect(page.locator("#tree :focus b")).to_have_text("0")

    box = page.locator("#tree a").first.bounding_box()
    page.mouse.move(box["x"] + 20, box["y"] + 12)
    for click_count in (1, 2):
        page.mouse.down(click_count=click_count)
        page.mouse.up(click_count=click_count)
        expect_prefix(page, "4")
    assert page.url.endswith("#prefix=4")

    for _ in range(2):
        page.locator("#quality").scroll_into_view_if_needed()
        page.locator("#colliding a").click()
        expect(page.locator("#tree [aria-current]")).to_be_focused()
        expect(page.locator("#tree [aria-current]")).to_be_in_viewport(ratio=0.99)

    address = page.url
    box = page.locator("#tree").get_by_text("SID 4-2-2-12", exact=True).bounding_box()
    middle = box["y"] + box["height"] / 2
    page.mouse.move(box["x"] + 1, middle)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] - 1, middle, steps=5)
    page.mouse.up()
    assert page.evaluate("getSelection().toString()") == "SID 4-2-2-12"
    assert page.url == address


def test_back_reload_and_a_shared_address_show_the_same_view(tmp_path, open_page):
    page = open_page(write_titled_report(tmp_path, SHOP))
    zoom_into(page, "7")
    search_names(page, "paris")
    page.press("#query", "Enter")
    expect_prefix(page, "1-4")
    page.reload()
    expect(page.locator("#tree [aria-current]")).to_contain_text("item id SKU-9 &#=")
    page.go_back()
    expect_prefix(page, "7")
    page.go_back()
    expect_prefix(page, "All items")
    for address, expected_prefix, notice in [("1-3", "1", "no prefix 1-3"), ("1-0&item=bare", "1-0", "no item bare")]:
        page.goto(f"{(tmp_path / 'report.html').as_uri()}#prefix={address}")
        expect_prefix(page, expected_prefix)
        expect(page.locator("#notice")).to_contain_text(notice)


def test_a_full_first_view_is_readable_and_works_by_keyboard(tmp_path, open_page):
    sids = [(a, b, 0) for a in range(224) for b in range(max(1, 40 - a))]
    rows = [(f"sku{n}", sid, f"A fairly long title for product number {n}") for n, sid in enumerate(sids)]
    page = open_page(write_titled_report(tmp_path, rows))
    drawn = page.locator("#tree .name").evaluate_all(
        "all => all.map(name => [parseFloat(getComputedStyle(name).fontSize), name.clientHeight / name.scrollHeight])"
    )
    assert len(drawn) == 224
    assert all(pixels >= 12 and visible == 1 for pixels, visible in drawn)

    def press_keys(*keys):
        for key in keys:
            page.keyboard.press(key)
        return page.locator("#tree :focus b")

    expect(press_keys("Tab")).to_have_text("0")
    columns = int(press_keys("ArrowDown").inner_text())
    assert columns > 1
    expect(press_keys("ArrowRight", "ArrowRight", "ArrowUp", "ArrowLeft")).to_have_text("1")
    expect(press_keys("Enter")).to_have_text("1-0")
    expect(press_keys("End")).to_have_text("1-38")
    expect(press_keys("Escape")).to_have_text("1")
    press_keys("Tab")
    expect(page.locator("#query")).to_be_focused()
    expect(press_keys("Shift+Tab")).to_have_text("1")
    press_keys("/", *"sku41", "ArrowDown", "Enter")
    expect_prefix(page, "1-1")


def test_hostile_text_stays_text(tmp_path, open_page):
    rows = [(f"{text}!", (n, 0), text) for n, text in enumerate(HOSTILE)] + [("twin", (0, 0), "twin")]
    write_titled_report(tmp_path, rows)
    source = (tmp_path / "sids.parquet").rename(tmp_path / "<img src=x>$style.parquet")
    run_report(source, "-o", tmp_path / "report.html", "--titles", tmp_path / "titles.csv", "--against", source)
    # Without the page's security policy, which would hide an escaping bug.
    page = open_page(tmp_path / "report.html", bypass_csp=True)

    assert page.inner_text("h1") == source.name
    assert page.text_content("#churn .legendtext") == f"against {source.name}"
    assert f"item id {HOSTILE[0]}! {HOSTILE[0]}" in page.text_content("#colliding")
    assert set(HOSTILE) <= set(page.locator("#tree .name").all_text_contents())
    for n, text in enumerate(HOSTILE):
        assert search_names(page, text) == [text]
        page.press("#query", "Enter")
        expect(page.locator("[aria-current]")).to_contain_text(f"{text}SID {n}-0 · item id {text}!")
    page.goto(f"{(tmp_path / 'report.html').as_uri()}#prefix={HOSTILE[0]}")
    expect(page.locator("#notice")).to_contain_text(HOSTILE[0])
    assert page.locator("img, a:not([href^='#'])").count() == 0
    assert page.evaluate("window.ran") is None


def test_shared_sids_are_listed_and_marked_and_unknown_sizes_are_said_to_be(tmp_path, open_page):
    sids = [(n, 0) for n in range(400)] + [(7, 0), (7, 0), (7, 1), (9, 0)]
    index = {str(n): [f"<a_{a}>", f"<b_{b}>"] for n, (a, b) in enumerate(sids)}
    (tmp_path / "index.json").write_text(json.dumps(index))
    run_report(tmp_path / "index.json", "-o", tmp_path / "report.html")
    page = open_page(tmp_path / "report.html")

    assert page.locator("dd").all_inner_texts()[-2:] == ["unknown", "5"]
    assert "the room left is unknown" in page.inner_text("#capacity")
    assert "--embeddings" in page.inner_text("#quality")
    assert page.inner_text("#collisions h2") == "5 items share 2 SIDs"
    expect(page.locator("#colliding a")).to_have_text(
        ["SID 7-0 3 itemsitem id 7 item id 400 item id 401", "SID 9-0 2 itemsitem id 9 item id 403"]
    )
    expect(page.locator("#tree .warning")).to_have_text(["3 share an SID", "2 share an SID"])
    page.get_by_role("button", name="Show more (100 left)").click()
    expect(page.locator("#tree a")).to_have_count(400)
    page.locator("#colliding a").first.click()
    expect(page.locator("#tree a")).to_have_class(["colliding"] * 3 + [""])


def test_a_page_that_lacks_items_says_so_and_keeps_the_colliding_ones(tmp_path, open_page):
    rows = [(f"sku{n}", (n // 50, min(n % 50, 48)), "thing") for n in range(100)]
    page = open_page(write_titled_report(tmp_path, rows, "--max-items", 6))
    assert "holds 6 of the 100 items" in page.inner_text("#coverage")
    assert len(search_names(page, "thing")) == 6
    assert page.locator("#colliding .name").count() == 4


def test_a_live_version_shows_its_history(index, open_page):
    vectors, _ = make_blobs(600)
    arbitrary = [(n // 100, n // 10 % 10, n % 10, 0) for n in range(600)]
    index.load(
        make_item_ids(600),
        vectors,
        "--sids",
        write_sid_file(index.directory / "sids.parquet", make_item_ids(600), arbitrary),
    )
    churn = index.run_json("compact", "--once", "--fresh", "--force")["build"]["churn"]
    index.run("pin", 1, "--name", HOSTILE[0])
    output = index.directory / "report.html"
    assert index.run_json("report", "-o", output) == {"output": str(output), "items": 600, "version": 2}

    page = open_page(output)
    assert page.inner_text("h1") == f"{index.name}, version 2"
    assert churn[-1] > 0
    assert read_plot_values(page, "churn", "y") == {"against version 1": churn}
    newest, first = page.locator("#versions tr").all_inner_texts()[1:]
    assert f"{churn[-1]:.1%}" in newest
    assert HOSTILE[0] in first
    assert "600 of 4,294,967,296 possible SIDs are taken: under 0.1%." in page.inner_text("#capacity")


@pytest.mark.parametrize("budget", [10, 100, 700, 5000])
def test_the_outline_has_every_prefix_and_spreads_its_examples(budget):
    sids = np.random.default_rng(0).integers(0, 8, (3000, 4), np.int32)
    ids = make_item_ids(3000)
    tree = build_outline(ids, sids, dict.fromkeys(ids[::2], "titled"), budget)
    included = sids[[int(item.removeprefix("item")) for item in tree.items["ids"]]].tolist()
    assert len(included) == min(budget, 3000)
    for depth, level in enumerate(tree.levels):
        sizes = sorted(Counter(tuple(sid[:depth]) for sid in sids.tolist()).items())
        assert level["sizes"] == [size for _, size in sizes]
        if len(sizes) <= budget:
            assert min(level["representatives"]) >= 0
            representatives = np.cumsum([0, *level["includedCounts"][:-1]]) + level["representatives"]
            assert [tuple(included[n][:depth]) for n in representatives] == [prefix for prefix, _ in sizes]
    assert budget > 10 or tree.vocabulary == ["titled"]


def test_bad_input_is_rejected_and_nothing_is_overwritten(tmp_path):
    source, output = write_sid_file(tmp_path / "sids.parquet", ["a"], [(0, 0)]), tmp_path / "report.html"
    assert json.loads(run_report(source, "-o", output, "--json"))["items"] == 1
    before = source.read_bytes(), output.read_bytes()
    assert "one of the input files" in run_report(source, "-o", source, code=1)
    disjoint = write_sid_file(tmp_path / "disjoint.parquet", ["b"], [(0, 0)])
    assert "no item in common" in run_report(source, "-o", output, "--against", disjoint, code=1)
    longer = write_sid_file(tmp_path / "longer.parquet", ["a"], [(0, 0, 0)])
    assert "SIDs of 3" in run_report(source, "-o", output, "--against", longer, code=1)
    assert (source.read_bytes(), output.read_bytes()) == before
