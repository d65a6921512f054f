"""One self-contained HTML page that shows a set of SIDs."""

from sidstream.quality.report.data import ReportData, VersionRow, count_churn
from sidstream.quality.report.page import render_report
from sidstream.quality.report.scores import compute_random_baseline

__all__ = ["ReportData", "VersionRow", "compute_random_baseline", "count_churn", "render_report"]
