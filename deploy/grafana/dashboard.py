"""The dashboard's source. `python deploy/grafana/dashboard.py` writes dashboards/sidstream.json."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as styles
from grafana_foundation_sdk.models import dashboard as model

OUTPUT = Path(__file__).with_name("dashboards") / "sidstream.json"

_SOURCE = styles.DataSourceRef(type_val="prometheus", uid="${datasource}")
_SCOPE = 'namespace=~"$namespace", index="$index"'


def _build_query(expression: str) -> prometheus.Dataquery:
    """Every sidstream series in the expression is narrowed to the chosen index."""
    scoped = re.sub(
        r"(sidstream_\w+)(?:\{([^}]*)\})?",
        lambda series: f"{series[1]}{{{', '.join(filter(None, [_SCOPE, series[2]]))}}}",
        expression,
    )
    return prometheus.Dataquery().expr(scoped.replace("[rate]", "[$__rate_interval]")).datasource(_SOURCE)


def _build_stat(
    title: str, description: str, unit: str, query: str, colors: Sequence[tuple[float | None, str]] = ()
) -> stat.Panel:
    steps = [model.Threshold(value=start, color=color) for start, color in colors or [(None, "text")]]
    return (
        stat.Panel()
        .title(title)
        .description(description)
        .datasource(_SOURCE)
        .unit(unit)
        .span(4)
        .height(4)
        # An instant query, so that a service that is down shows nothing rather than its last value.
        .with_target(_build_query(query).instant().ref_id("A"))
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .thresholds(dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps))
        .color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.THRESHOLDS))
        .no_value("-")
    )


def _build_graph(
    title: str, description: str, unit: str, queries: Mapping[str, str], stacked: bool = False
) -> timeseries.Panel:
    """`queries` maps each legend to its expression."""
    panel = (
        timeseries.Panel()
        .title(title)
        .description(description)
        .datasource(_SOURCE)
        .unit(unit)
        .span(8)
        .height(8)
        .axis_soft_min(0)
        .fill_opacity(40 if stacked else 8)
        .stacking(common.StackingConfig().mode(styles.StackingMode.NORMAL if stacked else styles.StackingMode.NONE))
        .legend(common.VizLegendOptions().show_legend(True).placement(styles.LegendPlacement.BOTTOM))
        .tooltip(common.VizTooltipOptions().mode(styles.TooltipDisplayMode.MULTI))
    )
    for name, (legend, query) in zip("ABCD", queries.items(), strict=False):
        panel.with_target(_build_query(query).range().legend_format(legend).ref_id(name))
    return panel


def _format_quantile(quantile: float, histogram: str) -> str:
    return f"histogram_quantile({quantile}, sum by (le) (rate(sidstream_{histogram}_bucket[rate])))"


def _build_thresholds(value: float, color: str = "orange") -> list[tuple[float | None, str]]:
    return [(None, "green"), (value, color)]


def _build_overview_panels() -> list[Any]:
    return [
        _build_stat(
            "Leaders",
            "Writer processes that hold the leader lease. Expected: 1.",
            "none",
            "sum(sidstream_leader) or vector(0)",
            [(None, "red"), (1, "green"), (2, "orange")],
        ),
        _build_stat(
            "Stalled components",
            "`sidstream status` and /readyz show the error.",
            "none",
            "sum(sidstream_stalled)",
            _build_thresholds(1, "red"),
        ),
        _build_stat(
            "Consumer lag",
            "Input records that are not committed yet.",
            "short",
            "max(sidstream_consumer_lag_records)",
            _build_thresholds(10_000),
        ),
        _build_stat(
            "Time since last compaction",
            "Since a version was last published, or found to be up to date.",
            "s",
            "time() - max(sidstream_compaction_last_success_timestamp_seconds)",
            _build_thresholds(8 * 86_400),
        ),
        _build_stat("Items", "Items that are not deleted.", "short", "max(sidstream_items)"),
        _build_stat("Active version", "The default version for new readers.", "none", "max(sidstream_active_version)"),
    ]


def _build_throughput_panels() -> list[Any]:
    return [
        _build_graph(
            "Input throughput",
            "Events by outcome. Duplicates are ignored; rejected events become dead letters.",
            "ops",
            {"{{outcome}}": "sum by (outcome) (rate(sidstream_events_total[rate]))"},
            stacked=True,
        ),
        _build_graph(
            "End-to-end latency",
            "From an input record's timestamp until Kafka has its SID.",
            "s",
            {
                "p50": _format_quantile(0.5, "event_latency_seconds"),
                "p99": _format_quantile(0.99, "event_latency_seconds"),
            },
        ),
        _build_graph(
            "Consumer lag and outbox backlog",
            "Input records not yet committed, and committed events not yet published to Kafka.",
            "short",
            {
                "consumer lag": "max(sidstream_consumer_lag_records)",
                "unpublished events": "max(sidstream_outbox_events)",
            },
        ),
        _build_graph(
            "Time per stage",
            "Decode, assign and commit share one thread: at a sum of 100%, the writer is saturated.",
            "percentunit",
            {"{{stage}}": "sum by (stage) (rate(sidstream_stage_seconds_total[rate]))"},
        ),
        _build_graph(
            "CPU",
            "Cores in use.",
            "short",
            {"{{instance}}": "rate(process_cpu_seconds_total[rate]) and on (job, instance) sidstream_build_info"},
        ),
        _build_graph(
            "Memory",
            "Resident memory.",
            "bytes",
            {"{{instance}}": "process_resident_memory_bytes and on (job, instance) sidstream_build_info"},
        ),
    ]


def _build_availability_panels() -> list[Any]:
    return [
        _build_graph(
            "Stalls",
            "1 while a component fails and retries.",
            "none",
            {"{{part}}": "max by (part) (sidstream_stalled)"},
            stacked=True,
        ),
        _build_graph("Leadership", "1 for the leader, 0 for a standby.", "none", {"{{instance}}": "sidstream_leader"}),
        _build_graph(
            "Dead letters",
            "Records sent to the dead-letter queue (DLQ). `sidstream dead-letters` lists them.",
            "ops",
            {"{{reason}}": "sum by (reason) (rate(sidstream_dead_letters_total[rate]))"},
            stacked=True,
        ),
        _build_graph(
            "Commit log size in Redis",
            "Commits not yet flushed to storage. Backpressure stops input at writer.max_log_bytes.",
            "bytes",
            {"log": "max(sidstream_outbox_bytes)"},
        ),
        _build_graph(
            "Failovers, Redis repairs and rebuilds",
            "Per trailing hour. The first leader election counts too. A repair follows data loss in Redis.",
            "short",
            {
                "leader elections": "round(sum(increase(sidstream_takeovers_total[1h])))",
                "repairs": "round(sum(increase(sidstream_repairs_total[1h])))",
                "rebuilds {{outcome}}": "round(sum by (outcome) (increase(sidstream_compactions_total[1h])))",
            },
        ),
        _build_graph(
            "Segment files",
            "A new leader reads all of them at failover. The compactor merges the small ones.",
            "short",
            {"files": "max(sidstream_segment_files)"},
        ),
    ]


def _build_quality_panels() -> list[Any]:
    return [
        _build_graph(
            "Nearest-neighbor similarity (drift)",
            "Cosine similarity of new items. A drop indicates a distribution shift or another embedding model.",
            "none",
            {
                "p50": _format_quantile(0.5, "neighbour_similarity"),
                "p10": _format_quantile(0.1, "neighbour_similarity"),
            },
        ),
        _build_graph(
            "Items added since the build",
            "The fraction of each version's items that were assigned incrementally.",
            "percentunit",
            {"version {{version}}": "max by (version) (sidstream_version_added_ratio)"},
        ),
        _build_graph(
            "Clusters by size",
            "In the active version.",
            "short",
            {"{{size}} items": "max by (size) (sidstream_clusters)"},
            stacked=True,
        ),
        _build_graph(
            "Free codes under the fullest node",
            "In the active version. At 0, new clusters overflow to another parent.",
            "percentunit",
            {"level {{level}}": 'min by (level) (sidstream_free_codes_ratio{node="fullest"})'},
        ),
        _build_graph(
            "SID space utilization",
            "The fraction of all possible SIDs that is issued, including to deleted items. At 100% the writer stops.",
            "percentunit",
            {"version {{version}}": "max by (version) (sidstream_version_used_slots_ratio)"},
        ),
        _build_graph(
            "Splits and displaced clusters",
            "Splits per trailing hour, and the total of clusters that overflowed a full parent.",
            "short",
            {
                "splits": "round(sum(increase(sidstream_splits_total[1h])))",
                "displaced in version {{version}}": "max by (version) (sidstream_version_displaced_clusters)",
            },
        ),
        _build_graph(
            "Silhouette at the latest rebuild",
            "Sampled, for the finest clusters. Higher is better.",
            "none",
            {"{{when}}": "max by (when) (sidstream_compaction_silhouette)"},
        ),
        _build_graph(
            "Churn at the latest rebuild",
            "The fraction of items whose codes changed, down to each level.",
            "percentunit",
            {"level {{level}}": "max by (level) (sidstream_compaction_churn_ratio)"},
        ),
        _build_graph(
            "Versions",
            "Every new item is assigned and written once per live version.",
            "none",
            {
                "live": "max(sidstream_live_versions)",
                "pinned": "sum(max by (version) (sidstream_version_pins) > bool 0)",
            },
        ),
        _build_stat(
            "Latest rebuild duration",
            "Time taken to build the newest version.",
            "s",
            "max(sidstream_compaction_duration_seconds)",
        ).span(8),
        _build_stat(
            "Compaction blocked",
            "1 while a rebuild is due but too many versions are live.",
            "none",
            "max(sidstream_compaction_waiting)",
            _build_thresholds(1),
        ).span(8),
        _build_stat(
            "Auto-promotion paused",
            "1 after a rollback, until promotion is resumed.",
            "none",
            "max(sidstream_promotion_held)",
            _build_thresholds(1),
        ).span(8),
    ]


def _build_label_variable(label: str, selector: str = "") -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(label)
        .label(label.capitalize())
        .datasource(_SOURCE)
        .query(f"label_values(sidstream_build_info{selector}, {label})")
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
    )


def render_json() -> str:
    board = (
        dashboard.Dashboard("sidstream")
        .uid("sidstream")
        .tags(["sidstream"])
        .readonly()
        .refresh("30s")
        .time("now-3h", "now")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
        # Outside Kubernetes there is no such label, which `.*` matches too.
        .with_variable(_build_label_variable("namespace").include_all(True).all_value(".*"))
        .with_variable(_build_label_variable("index", '{namespace=~"$namespace"}'))
    )
    rows = {
        "Overview": _build_overview_panels(),
        "Throughput and latency": _build_throughput_panels(),
        "Availability and errors": _build_availability_panels(),
        "SID quality and capacity": _build_quality_panels(),
    }
    for row, (title, panels) in enumerate(rows.items(), 1):
        board.with_row(dashboard.Row(title).id(100 * row))
        for panel_id, panel in enumerate(panels, 100 * row + 1):
            board.with_panel(panel.id(panel_id))
    return json.dumps(board.build(), cls=JSONEncoder, indent=1, sort_keys=True) + "\n"


if __name__ == "__main__":
    OUTPUT.write_text(render_json())
