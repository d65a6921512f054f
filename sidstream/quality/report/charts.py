"""The report's small charts."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

import numpy as np
from plotly import graph_objects as go

from sidstream.core.arrays import Ints
from sidstream.quality.formatting import format_percent
from sidstream.quality.report.data import ChurnCounts

Figure = dict[str, Any]

_COLORS = ("#3d6fb4", "#e08a3c", "#3f9d7c", "#9468b5", "#c85a67", "#7b8794", "#b59b2e")
_GRID_COLOR = "#e9edf2"
# Up to this size each one gets its own bar.
_MAX_EXACT_SIZE = 48


def plot_cluster_sizes(sizes: Ints) -> Figure:
    labels: list[int] | list[str]
    if is_exact := sizes.max() <= _MAX_EXACT_SIZE:
        counts = np.bincount(sizes)[1:]
        labels = list(range(1, len(counts) + 1))
    else:
        counts = np.bincount(np.ceil(np.log2(sizes)).astype(np.int64))
        labels = [
            f"{2 ** (exponent - 1) + 1:,}-{2**exponent:,}" if exponent > 1 else str(2**exponent)
            for exponent in range(len(counts))
        ]
    bars = go.Bar(x=labels, y=counts.tolist(), hovertemplate="%{y:,} clusters of size %{x}<extra></extra>")
    return _make_figure(
        [bars],
        xaxis={
            "title": "items in the cluster",
            "type": "linear" if is_exact and len(counts) > 12 else "category",
        },
        # A few large clusters matter most, and would vanish on a linear scale.
        yaxis={"title": "clusters", "type": "log", "dtick": 1, "range": [-0.3, np.log10(counts.max()) + 0.3]},
    )


def plot_churn(counts_by_name: Mapping[str, ChurnCounts]) -> Figure | None:
    if not counts_by_name:
        return None
    bars = []
    for name, counts in counts_by_name.items():
        fractions = [count / counts.compared_count for count in counts.changed_counts]
        bars.append(
            go.Bar(
                x=_get_level_names(len(fractions)),
                y=fractions,
                # Plotly parses tags and entities in its texts.
                name=f"against {escape(name, quote=False)}",
                text=[f"{count:,}" for count in counts.changed_counts],
                textposition="outside",
                cliponaxis=False,
                customdata=list(map(format_percent, fractions)),
                hovertemplate=f"%{{text}} of {counts.compared_count:,}: %{{customdata}}",
            )
        )
    return _make_figure(
        bars, showlegend=True, hovermode="x unified", yaxis={"tickformat": ".4~%", "rangemode": "nonnegative"}
    )


def _get_level_names(count: int) -> list[str]:
    return [f"level {level}" for level in range(1, count + 1)]


def _make_figure(traces: Sequence[Any], **layout: Any) -> Figure:
    axis = {
        "fixedrange": True,
        "automargin": True,
        "gridcolor": _GRID_COLOR,
        "zeroline": False,
        "ticklabelstandoff": 4,
    }
    style = go.Layout(
        template={},
        colorway=_COLORS,
        font={"family": "system-ui, sans-serif", "size": 11, "color": "#4a5563"},
        margin={"l": 8, "r": 24, "t": 28, "b": 8},
        legend={"orientation": "h", "x": 0, "y": 1.06, "yanchor": "bottom", "font": {"size": 11}},
        xaxis=axis,
        yaxis=axis,
    )
    return go.Figure(traces, style).update_layout(**layout).to_dict()
