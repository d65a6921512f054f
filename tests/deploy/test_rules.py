"""Alert rules, the dashboard, and the pages that describe them."""

import json
import re
import runpy
import shutil

import pytest
import yaml

from tests.deploy.programs import DEPLOY, ROOT, run_program

PROMETHEUS = DEPLOY / "prometheus"


def read_alert_rules():
    groups = yaml.safe_load((PROMETHEUS / "alerts.yml").read_text())["groups"]
    return [rule for group in groups for rule in group["rules"]]


@pytest.mark.parametrize("file", ["prometheus.yml", "kubernetes.yml"])
def test_prometheus_accepts_its_configuration(tmp_path, file):
    config = yaml.safe_load((PROMETHEUS / file).read_text())
    # Debian builds Prometheus without Kubernetes discovery.
    config["scrape_configs"][0].pop("kubernetes_sd_configs", None)
    (tmp_path / file).write_text(yaml.safe_dump(config))
    shutil.copy(PROMETHEUS / "alerts.yml", tmp_path)
    assert f"{len(read_alert_rules())} rules found" in run_program("promtool", "check", "config", tmp_path / file)


def test_each_alert_fires_and_stays_quiet_when_it_should():
    cases = PROMETHEUS / "alerts.test.yml"
    run_program("promtool", "test", "rules", cases)
    checks = [check for case in yaml.safe_load(cases.read_text())["tests"] for check in case["alert_rule_test"]]
    names = {rule["alert"] for rule in read_alert_rules()}
    assert {check["alertname"] for check in checks if "exp_alerts" in check} == names
    assert {check["alertname"] for check in checks if "exp_alerts" not in check} == names


def test_each_alert_links_to_its_runbook_entry():
    runbook, reference = ((ROOT / "docs/operations" / page).read_text() for page in ("runbook.md", "monitoring.md"))
    assert re.findall(r"^## (Sidstream\w+)$", runbook, re.M) == [rule["alert"] for rule in read_alert_rules()]
    for rule in read_alert_rules():
        link = f"runbook.md#{rule['alert'].lower()}"
        assert rule["annotations"]["runbook_url"] == f"docs/operations/{link}"
        assert f"({link})" in reference
        assert rule["annotations"]["description"]


# The newer format is one that earlier Grafana releases cannot read.
@pytest.mark.filterwarnings("ignore:Prefer using dashboardv2")
def test_the_dashboard_is_what_grafanas_sdk_builds_from_its_source():
    source = runpy.run_path(DEPLOY / "grafana" / "dashboard.py")
    assert json.loads(source["OUTPUT"].read_text()) == json.loads(source["render_json"]())


def test_panels_do_not_overlap():
    panels = json.loads((DEPLOY / "grafana/dashboards/sidstream.json").read_text())["panels"]
    cells = [
        (grid_position["x"] + x, grid_position["y"] + y)
        for grid_position in (panel["gridPos"] for panel in panels)
        for x in range(grid_position["w"])
        for y in range(grid_position["h"])
    ]
    assert len(cells) == len(set(cells))
    assert max(x for x, _ in cells) == 23
