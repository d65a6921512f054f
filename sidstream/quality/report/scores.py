"""The table of quality metrics, each with its description and a baseline."""

import math

import numpy as np

from sidstream.core.arrays import Codes, Ints, Matrix, normalize_rows
from sidstream.quality.formatting import format_percent
from sidstream.quality.metrics import NEIGHBOR_COUNT, DepthQuality, compute_silhouette, encode_prefixes
from sidstream.quality.report.data import RandomBaseline, ReportData
from sidstream.quality.report.markup import render_table, render_with_note
from sidstream.quality.report.outline import sort_prefixes

_DESCRIPTIONS = {
    "Prefixes": "The groups at this level. A group is the items whose SIDs agree down to the level.",
    "Items in a group": "The mean. A far larger group means that the tree is uneven.",
    "Entropy": "How evenly the items use this level's codes. Higher is more even. "
    "sidstream's last code counts through a cluster, so it is low there by design.",
    "Cosine similarity": "How alike an item is to the rest of its group. Higher is better, up to 1.",
    "Silhouette": "Whether an item is nearer to its own group (up to 1) or to another (down to -1). "
    "At 0 it is as near to both.",
    "Neighbours kept": f"The share of an item's {NEIGHBOR_COUNT} nearest items that are in its group. "
    "Small groups cannot hold them all, so compare it with the most that would fit.",
}


def compute_random_baseline(vectors: Matrix, sids: Codes, sample: int) -> RandomBaseline:
    rng = np.random.default_rng(0)
    count = min(sample, len(vectors))
    rows = np.sort(rng.choice(len(vectors), count, replace=False))
    total = normalize_rows(vectors[rows]).sum(axis=0, dtype=np.float64)
    # The square of the sum holds every pair's product, and a 1 for each item with itself.
    similarity = float(total @ total - count) / max(count * (count - 1), 1)
    shuffled = rng.permutation(sids)
    depths = range(1, sids.shape[1] + 1)
    return RandomBaseline(
        similarity, [compute_silhouette(vectors, encode_prefixes(shuffled, depth), sample) for depth in depths]
    )


def render_score_table(report: ReportData) -> str:
    starts = sort_prefixes(report.sids)[1]
    columns = [
        _render_counts(report, depth) | _render_scores(report, depth, np.diff(level, append=len(report.item_ids)))
        for depth, level in zip(report.quality, starts[1:], strict=True)
    ]
    rows = [
        [render_with_note(f"<b>{name}</b>", description), *(column.get(name, "-") for column in columns)]
        for name, description in _DESCRIPTIONS.items()
        if name in columns[0]
    ]
    if report.random_baseline is None:
        note = "Give <code>--embeddings</code> to see also how alike the items of a group are."
    else:
        note = (
            "Scores come from a sample of items. “Random” is the score if the same SIDs were dealt out to "
            "the items at random. A dash means that each sampled item is alone in its group."
        )
    return f"<p>{note}</p>{render_table(['Figure', *(f'Level {depth.depth}' for depth in report.quality)], rows)}"


def _render_counts(report: ReportData, depth: DepthQuality) -> dict[str, str]:
    code_count = report.codebook_sizes[depth.depth - 1] if report.codebook_sizes else depth.codes_used
    uniform_note = f"even use of {code_count:,}: {math.log2(code_count):.2f}"
    return {
        "Prefixes": f"{depth.clusters:,}",
        "Items in a group": render_with_note(f"{depth.items_per_id:,.1f}", f"largest: {depth.largest_cluster:,}"),
        "Entropy": render_with_note(f"{depth.entropy_bits:.2f} bits", uniform_note),
    }


def _render_scores(report: ReportData, depth: DepthQuality, sizes: Ints) -> dict[str, str]:
    baseline = report.random_baseline
    if baseline is None or depth.cosine_similarity is None or depth.neighbours_kept is None:
        return {}
    item_count = len(report.item_ids)
    k = min(NEIGHBOR_COUNT, item_count - 1)
    random_recall = np.average((sizes - 1) / (item_count - 1), weights=sizes)
    max_recall = np.average(np.minimum(sizes - 1, k) / k, weights=sizes)
    return {
        "Cosine similarity": render_with_note(
            f"{depth.cosine_similarity:.3f}", f"random: {baseline.cosine_similarity:.3f}"
        ),
        "Silhouette": render_with_note(
            f"{depth.silhouette:.3f}", f"random: {baseline.silhouettes[depth.depth - 1]:.3f}"
        ),
        "Neighbours kept": render_with_note(
            format_percent(depth.neighbours_kept),
            f"random: {format_percent(random_recall)}<br>most that fit: {format_percent(max_recall)}",
        ),
    }
