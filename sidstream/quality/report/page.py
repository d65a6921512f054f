"""Renders the page. User-provided text is escaped, or passed as data that the scripts insert as text nodes."""

import gzip
import hashlib
import json
from base64 import b64encode
from datetime import UTC, datetime
from html import escape
from importlib.resources import files
from string import Template

import numpy as np
from plotly.offline import get_plotlyjs

from sidstream.quality.formatting import format_percent
from sidstream.quality.report import charts
from sidstream.quality.report.capacity import render_capacity
from sidstream.quality.report.data import ReportData
from sidstream.quality.report.markup import format_count, render_table
from sidstream.quality.report.outline import build_outline
from sidstream.quality.report.scores import render_score_table

_MAX_VERSION_ROWS = 30
_SCRIPTS = ("catalog.js", "search.js", "widgets.js", "report.js")


def render_report(report: ReportData, max_items: int) -> str:
    """Return a self-contained HTML page that lists at most `max_items` items."""
    tree = build_outline(report.item_ids, report.sids, report.titles, max_items)
    sizes = np.array(tree.levels[-1]["sizes"])
    colliding_count = tree.levels[0]["colliding"][0]
    data = {
        "levels": tree.levels,
        "items": tree.items,
        "vocabulary": tree.vocabulary,
        "figures": {"sizes": charts.plot_cluster_sizes(sizes), "churn": charts.plot_churn(report.churn)},
    }
    # All first bytes, then all second bytes, and so on: the high ones are mostly zero, and compress away.
    byte_planes = tree.title_words.astype("<u4").view(np.uint8).reshape(-1, 4).T
    scripts = {"plotly": get_plotlyjs(), "script": "\n".join(map(_read_asset, _SCRIPTS))}
    return Template(_read_asset("report.html")).substitute(
        scripts,
        script_hashes=" ".join(map(_compute_csp_hash, scripts.values())),
        style=_read_asset("report.css"),
        data=_compress_to_base64(json.dumps(data, separators=(",", ":")).encode()),
        title_words=_compress_to_base64(byte_planes.tobytes()),
        name=escape(report.name),
        summary=_render_summary(report, len(sizes), colliding_count),
        coverage=_render_coverage(len(tree.items["ids"]), len(report.item_ids)),
        collisions=_render_collisions(report, colliding_count),
        churn_summary=_render_churn_summary(report),
        capacity=render_capacity(report),
        scores=render_score_table(report),
        versions=_render_versions(report),
    )


def _read_asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


def _compress_to_base64(data: bytes) -> str:
    return b64encode(gzip.compress(data, 4, mtime=0)).decode()


def _compute_csp_hash(script: str) -> str:
    return f"'sha256-{b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"


def _render_summary(report: ReportData, cluster_count: int, colliding_count: int) -> str:
    sizes = report.codebook_sizes
    entries = {
        "items": f"{len(report.item_ids):,}",
        "clusters": f"{cluster_count:,}",
        "levels": report.sids.shape[1],
        "codebook sizes": " · ".join(map(str, sizes)) if sizes else "unknown",
        "items that share an SID": f'<span class="warning">{colliding_count:,}</span>' if colliding_count else 0,
    }
    return "".join(f"<div><dt>{label}</dt><dd>{value}</dd></div>" for label, value in entries.items())


def _render_coverage(included_count: int, item_count: int) -> str:
    if included_count == item_count:
        return ""
    return (
        f'<p id="coverage" class="warning">This page holds {included_count:,} of the {item_count:,} items, and can '
        "list and find only those. <code>--max-items</code> raises the limit.</p>"
    )


def _render_collisions(report: ReportData, colliding_count: int) -> str:
    if not colliding_count:
        return ""
    shared_count = report.quality[-1].clusters - (len(report.item_ids) - colliding_count)
    return (
        f'<section id="collisions"><h2>{colliding_count:,} items share {format_count(shared_count, "SID")}</h2>'
        "<p>When a model generates such an SID, you cannot tell which of its items is meant. "
        'The tree marks the boxes that hold them.</p><div id="colliding" class="list"></div></section>'
    )


def _render_churn_summary(report: ReportData) -> str:
    paragraphs = []
    for name, counts in report.churn.items():
        changed_count = counts.changed_counts[-1]
        paragraphs.append(
            f'<p class="lead">Against {escape(name)}: {changed_count:,} of '
            f"{format_count(counts.compared_count, 'compared SID')} changed "
            f"({format_percent(changed_count / counts.compared_count)}).</p>"
        )
        only_here_count = len(report.item_ids) - counts.compared_count
        only_there_count = counts.other_count - counts.compared_count
        if only_here_count or only_there_count:
            paragraphs.append(
                f'<p class="warning">Not compared: {format_count(only_here_count, "item")} only in this report, '
                f"and {only_there_count:,} only in {escape(name)}.</p>"
            )
    return "".join(paragraphs)


def _format_cell(value: float | None, spec: str) -> str:
    return "-" if value is None else format(value, spec)


def _render_versions(report: ReportData) -> str:
    if not report.versions:
        return ""
    newest = sorted(report.versions, key=lambda version: (version.state == "retired", -version.version_id))
    headings = ["Version", "State", "Built, UTC", "Items then", "From", "Churn by level", "Silhouette", "Pins"]
    rows = (
        [
            version.version_id,
            version.state,
            f"{datetime.fromtimestamp(version.created_at, UTC):%Y-%m-%d %H:%M}",
            f"{version.item_count:,}",
            _format_cell(version.base_version_id, "d"),
            " · ".join(map(format_percent, version.churn or ())) or "-",
            _format_cell(version.silhouette, ".3f"),
            escape(", ".join(version.pins)) or "-",
        ]
        for version in newest[:_MAX_VERSION_ROWS]
    )
    omitted_count = len(newest) - _MAX_VERSION_ROWS
    note = "Each build, and how much it changed." + (
        f" {omitted_count:,} older ones are left out." if omitted_count > 0 else ""
    )
    return f'<section id="versions"><h2>Versions</h2><p>{note}</p>{render_table(headings, rows)}</section>'
