"""A real Prometheus, with the shipped rules, watches a real writer and compactor."""

import json
import math
import re
import urllib.error
import urllib.parse
import urllib.request

import numpy as np
import yaml
from prometheus_client.parser import text_string_to_metric_families

from sidstream.demo.processes import ServerProcess, reserve_port
from sidstream.observability.metrics import WriterMetrics
from tests.catalogs import make_blobs
from tests.deploy.programs import DEPLOY, ROOT, require_program, run_program
from tests.deploy.test_rules import read_alert_rules
from tests.deployment import make_item_ids, wait_until


class Prometheus(ServerProcess):
    """The shipped configuration, but with these targets, and with intervals of about a second."""

    def __init__(self, directory, ports):
        directory.mkdir()
        config = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())
        config["global"] = {"scrape_interval": "1s", "evaluation_interval": "500ms"}
        config["scrape_configs"][0]["static_configs"] = [{"targets": [f"127.0.0.1:{port}" for port in ports]}]
        (directory / "prometheus.yml").write_text(yaml.safe_dump(config))
        rules = (DEPLOY / "prometheus/alerts.yml").read_text()
        (directory / "alerts.yml").write_text(re.sub(r"for: \w+", "for: 1s", rules))
        port = reserve_port()
        options = [
            f"--config.file={directory}/prometheus.yml",
            f"--storage.tsdb.path={directory}/data",
            f"--web.listen-address=127.0.0.1:{port}",
        ]
        super().__init__([require_program("prometheus"), *options], port, directory / "log")
        self.start()

    def query_api(self, path, **parameters):
        url = f"http://127.0.0.1:{self.port}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        with urllib.request.urlopen(url, timeout=10) as response:
            return json.load(response)["data"]

    def query_values(self, query):
        try:
            values = [float(series["value"][1]) for series in self.query_api("query", query=query)["result"]]
        except urllib.error.HTTPError as error:
            # It listens before it is ready.
            if error.code == 503:
                return []
            raise AssertionError(f"{query}: {error.read()}") from error
        return [value for value in values if math.isfinite(value)]

    def get_firing_alerts(self):
        alerts = [alert for alert in self.query_api("alerts")["alerts"] if alert["state"] == "firing"]
        return {(alert["labels"]["alertname"], alert["labels"].get("index")) for alert in alerts}


def read_dashboard_queries(index):
    text = (DEPLOY / "grafana/dashboards/sidstream.json").read_text()
    for variable, value in {"$index": index, "$namespace": ".*", "$__rate_interval": "1m"}.items():
        text = text.replace(variable, value)
    return [target["expr"] for panel in json.loads(text)["panels"] for target in panel.get("targets", ())]


def find_selectors(query):
    return re.findall(r"sidstream_\w+(?:\{[^}]*\})?", query)


def test_prometheus_sees_every_series_and_misses_a_stopped_writer(index):
    require_program("prometheus")
    vectors, _ = make_blobs(1500)
    index.load(make_item_ids(1000), vectors[:1000])
    writer = index.start("run")
    compactor = index.start("compact", compaction__check_seconds=0.2)
    prometheus = index.enter_context(Prometheus(index.directory / "prometheus", [writer.port, compactor.port]))
    writer.wait_until_ready()
    compactor.wait_until_ready()
    index.stream_items(make_item_ids(50, "early"), vectors[1000:1050])
    index.run("compact", "--once", "--force")
    index.run("pin", 1)
    wait_until(lambda: prometheus.query_values("sidstream_active_version == 2"), description="a scrape of the writer")
    wait_until(lambda: prometheus.query_values("sidstream_compaction_waiting"), description="a scrape of the compactor")
    wait_until(lambda: not prometheus.get_firing_alerts(), description="no alert on a healthy index")
    index.stream_items(make_item_ids(40, "late"), vectors[1050:1090])

    # A healthy index makes an alert's whole query empty, so each series that it reads is queried separately.
    queries = read_dashboard_queries(index.name)
    assert len(queries) > 30
    pending = {
        *queries,
        *(s for query in queries + [r["expr"] for r in read_alert_rules()] for s in find_selectors(query)),
    }

    def has_all_series():
        pending.difference_update([query for query in pending if prometheus.query_values(query)])
        return not pending

    try:
        wait_until(has_all_series, 30)
    finally:
        assert not pending
    wait_until(lambda: prometheus.query_values("sum(sidstream_events_total{outcome='assigned'})") == [90])
    assert {rule["health"] for group in prometheus.query_api("rules")["groups"] for rule in group["rules"]} == {"ok"}
    # One scrape that takes over a second on a busy machine looks like a stopped service.
    wait_until(lambda: not prometheus.get_firing_alerts(), description="no alert on a healthy index")

    exported = set()
    for service in (writer, compactor):
        text = service.http_get("/metrics")[1]
        run_program("promtool", "check", "metrics", input=text)
        metrics = text_string_to_metric_families(text)
        exported |= {f.name + "_total" * (f.type == "counter") for f in metrics if f.name.startswith("sidstream_")}
    metrics_section = (ROOT / "docs/operations/monitoring.md").read_text().partition("\n## Metrics\n")[2]
    documented = re.findall(r"^\| `([a-z_]+)` \|", metrics_section, re.M)
    assert {f"sidstream_{name}" for name in documented} == exported

    index.produce_records([{"key": b"bad", "value": b"not JSON"}])
    wait_until(
        lambda: prometheus.get_firing_alerts() == {("SidstreamDeadLetters", index.name)},
        description="the dead letter's alert",
    )
    assert writer.stop() == 0
    expected = {("SidstreamDeadLetters", index.name), ("SidstreamNoWriter", index.name)}
    wait_until(
        lambda: prometheus.get_firing_alerts() == expected, description="the writer's alert, and not the compactor's"
    )
    compactor.stop()
    wait_until(
        lambda: ("SidstreamCompactorDown", index.name) in prometheus.get_firing_alerts(),
        description="the compactor's alert",
    )


def test_a_negative_similarity_does_not_look_like_a_restart():
    metrics = WriterMetrics("shop")
    metrics.similarity.observe_batch(np.array([0.5]))
    metrics.similarity.observe_batch(np.array([-0.25]))
    value = metrics.create_registry().get_sample_value
    assert value("sidstream_neighbour_similarity_sum", {"index": "shop"}) == 0.5
    assert value("sidstream_neighbour_similarity_bucket", {"index": "shop", "le": "0.0"}) == 1
