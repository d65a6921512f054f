"""The section on free SIDs and codes."""

import math

import numpy as np

from sidstream.quality.formatting import format_percent
from sidstream.quality.report.data import ReportData
from sidstream.quality.report.markup import format_count, render_table, render_with_note
from sidstream.quality.report.outline import count_per_range, sort_prefixes
from sidstream.serde.sid import format_sid


def render_capacity(report: ReportData) -> str:
    issued = report.sids if report.issued_sids is None else report.issued_sids
    order, starts = sort_prefixes(issued)
    sizes = report.codebook_sizes
    rows = []
    for level in range(issued.shape[1]):
        child_counts = count_per_range(starts[level], starts[level + 1])
        max_count = int(child_counts.max())
        prefix = format_sid(issued[order[starts[level][child_counts.argmax()]], :level])
        location = f'under <a href="#prefix={prefix}">{prefix}</a>' if level else "at the top"
        gauge = ""
        free = "unknown"
        if sizes:
            gauge = f'<meter value="{max_count}" max="{sizes[level]}" aria-label="Codes taken"></meter>'
            free = f"<b>{sizes[level] - max_count:,}</b> of {sizes[level]:,}"
        fullest = render_with_note(f"{gauge}{max_count:,}", location)
        distinct_count = len(np.unique(issued[:, level]))
        rows.append([level + 1, fullest, free, f"{child_counts.mean():,.1f}", f"{distinct_count:,}"])
    headings = [
        "Level",
        "Codes taken under the fullest prefix",
        "Codes still free there",
        "Taken under the average prefix",
        "Different codes over all prefixes",
    ]
    return (
        f'<p class="lead">{_render_summary(report, len(starts[-1]))}</p>'
        "<p>Every prefix can use the whole codebook of the next level. So room runs short only when one "
        f"prefix fills up, not when every code is in use somewhere.</p>{render_table(headings, rows)}"
    )


def _render_summary(report: ReportData, issued_count: int) -> str:
    if not report.codebook_sizes:
        return "The file does not give its codebook sizes, so the room left is unknown."
    capacity = math.prod(report.codebook_sizes)
    reclaimable_count = issued_count - report.quality[-1].clusters
    summary = f"{issued_count:,} of {capacity:,} possible SIDs are taken: {format_percent(issued_count / capacity)}."
    if reclaimable_count:
        summary += f" A new version would free {format_count(reclaimable_count, 'SID')} of deleted or moved items."
    return summary
