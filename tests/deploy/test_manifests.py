"""The compose file and the Kubernetes manifests, as their own tools read them. No container is started."""

import json
import os
import re
import shlex
import subprocess
from contextlib import closing
from unittest import mock

import kubernetes_validate
import pytest
import yaml

from sidstream.cli.serve import serve
from sidstream.demo.processes import start_redis
from sidstream.settings import load_settings
from sidstream.storage.connection import RedisConnection
from sidstream.storage.redis_store import RedisStore
from tests.deploy.programs import DEPLOY, run_program
from tests.servers import KAFKA_VERSION, resolve_kafka_classpath

DEFAULT_PORTS = {"run": 9464, "compact": 9465, "serve": 9466}


@pytest.fixture(scope="module")
def services():
    environment = os.environ | {"STORAGE_OWNER": "1000:1000", "DIMENSION": "32"}
    text = run_program("docker-compose", "-f", DEPLOY / "compose.yaml", "config", "--format", "json", env=environment)
    return json.loads(text)["services"]


@pytest.fixture(scope="module")
def resources():
    return list(yaml.safe_load_all(run_program("kustomize", "build", DEPLOY / "kubernetes")))


def load_container_settings(variables):
    """Load settings from the Dockerfile's last ENV, overridden by `variables`."""
    line = re.findall(r"^ENV (.*)", (DEPLOY / "Dockerfile").read_text().replace("\\\n", ""), re.M)[-1]
    image = dict(pair.split("=", 1) for pair in shlex.split(line))
    with mock.patch.dict(os.environ, image | variables, clear=True):
        return load_settings()


def resolve_host_path(service, path):
    """Map `path` in the container to its bind mount on the host."""
    volume = next(v for v in service["volumes"] if path.startswith(v["target"]))
    return DEPLOY / (volume["source"] + path.removeprefix(volume["target"]))


def test_compose_publishes_on_loopback_only(services):
    assert set(services) == {"kafka", "redis", "writer", "compactor", "prometheus", "grafana"}
    assert {port["host_ip"] for service in services.values() for port in service["ports"]} == {"127.0.0.1"}


def test_compose_services_find_each_other(services):
    advertised = services["kafka"]["environment"]["KAFKA_ADVERTISED_LISTENERS"]
    scrape = yaml.safe_load(resolve_host_path(services["prometheus"], "/etc/prometheus/prometheus.yml").read_text())
    for name in ("writer", "compactor"):
        settings = load_container_settings(services[name]["environment"])
        assert f"://{settings.kafka.bootstrap_servers[0]}" in advertised
        assert resolve_host_path(services[name], settings.storage.require_url()) == DEPLOY / "storage"
        assert settings.metrics.host == "0.0.0.0"
        target = f"{name}:{DEFAULT_PORTS[services[name]['command'][0]]}"
        assert target in scrape["scrape_configs"][0]["static_configs"][0]["targets"]
    assert f"://127.0.0.1:{services['kafka']['ports'][0]['published']}" in advertised


def test_grafana_finds_the_dashboard(services):
    grafana = services["grafana"]
    providers = yaml.safe_load(
        resolve_host_path(grafana, "/etc/grafana/provisioning/dashboards/sidstream.yaml").read_text()
    )
    (dashboard,) = resolve_host_path(grafana, providers["providers"][0]["options"]["path"]).iterdir()
    assert dashboard == resolve_host_path(grafana, grafana["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"])


def test_the_writer_accepts_composes_redis(services, tmp_path):
    # The test's server has AOF on, so it is turned off first.
    with (
        start_redis(tmp_path, "--appendonly", "no", *services["redis"]["command"][1:]) as redis,
        closing(RedisConnection(f"redis://127.0.0.1:{redis.port}/0")) as connection,
    ):
        assert RedisStore(connection, "default").check_durability()


def test_kafka_accepts_composes_settings(services, java, tmp_path):
    assert services["kafka"]["image"] == f"apache/kafka:{KAFKA_VERSION}"
    variables = services["kafka"]["environment"] | {"KAFKA_LOG_DIRS": tmp_path / "data"}
    properties = tmp_path / "server.properties"
    properties.write_text(
        "".join(f"{key.removeprefix('KAFKA_').lower().replace('_', '.')}={value}\n" for key, value in variables.items())
    )
    # Formatting checks the whole configuration, and opens no port.
    tool = ["java", "-XX:TieredStopAtLevel=1", "-cp", resolve_kafka_classpath(), "kafka.tools.StorageTool"]
    subprocess.run([*tool, "format", "-t", "A" + "b" * 20 + "Q", "-c", properties], check=True)
    assert (tmp_path / "data" / "meta.properties").exists()


def test_manifests_fit_the_kubernetes_schemas(resources):
    assert len(resources) == 5
    for resource in resources:
        kubernetes_validate.validate(resource, kubernetes_validate.latest_version(), strict=True)


def test_pods_get_valid_settings_shared_storage_and_the_right_probes(resources):
    by_name = {(resource["kind"], resource["metadata"]["name"]): resource for resource in resources}
    assert by_name["Deployment", "sidstream-writer"]["spec"]["replicas"] == 2
    for name in ("sidstream-writer", "sidstream-compactor"):
        pod = by_name["Deployment", name]["spec"]["template"]["spec"]
        (container,) = pod["containers"]
        settings = load_container_settings(
            by_name["ConfigMap", container["envFrom"][0]["configMapRef"]["name"]]["data"]
        )
        assert pod["enableServiceLinks"] is False

        volumes = {volume["name"]: volume for volume in pod["volumes"]}
        mounts = {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}
        claim = mounts[settings.storage.require_url()]["persistentVolumeClaim"]["claimName"]
        assert by_name["PersistentVolumeClaim", claim]["spec"]["accessModes"] == ["ReadWriteMany"]
        assert "emptyDir" in mounts["/tmp"]
        assert "ephemeral-storage" in container["resources"]["requests"]
        assert "cpu" in container["resources"]["limits"]

        assert container["ports"] == [{"name": "metrics", "containerPort": DEFAULT_PORTS[container["args"][0]]}]
        assert container["livenessProbe"]["httpGet"] == {"path": "/healthz", "port": "metrics"}
        assert container["readinessProbe"]["httpGet"] == {"path": "/readyz", "port": "metrics"}


def parse_serve_arguments(arguments):
    assert arguments[0] == "serve"
    return serve.make_context("serve", arguments[1:]).params


def test_the_compose_profile_serves_with_a_token():
    token = "a-token-for-the-tests"
    variables = {
        "STORAGE_OWNER": "1000:1000",
        "DIMENSION": "32",
        "SERVER_TOKEN": token,
        "SERVER_OPTIONS": "--version 3",
    }
    arguments = ("-f", DEPLOY / "compose.yaml", "--profile", "serve", "config", "--format", "json")
    server = json.loads(run_program("docker-compose", *arguments, env=os.environ | variables))["services"]["server"]
    settings = load_container_settings(server["environment"])
    assert (settings.server.host, settings.server.token.get_secret_value()) == ("0.0.0.0", token)
    assert settings.kafka.bootstrap_servers == ("kafka:19092",)
    assert parse_serve_arguments(server["command"])["version_ids"] == (1, 3)
    assert "serve" in server["build"]["args"]["EXTRAS"]
    ports = {(port["host_ip"], port["target"]) for port in server["ports"]}
    assert ports == {("127.0.0.1", settings.server.port), ("127.0.0.1", DEFAULT_PORTS["serve"])}


def test_the_kubernetes_service_routes_to_ready_servers(tmp_path):
    kustomization_path = (DEPLOY / "kubernetes").copy_into(tmp_path) / "kustomization.yaml"
    kustomization_path.write_text(kustomization_path.read_text().replace("resources: [", "resources: [server.yaml, "))
    resources = yaml.safe_load_all(run_program("kustomize", "build", kustomization_path.parent))
    by_kind = {
        resource["kind"]: resource for resource in resources if resource["metadata"]["name"] == "sidstream-server"
    }
    for resource in by_kind.values():
        kubernetes_validate.validate(resource, kubernetes_validate.latest_version(), strict=True)
    template = by_kind["Deployment"]["spec"]["template"]
    (container,) = template["spec"]["containers"]
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert by_kind["Service"]["spec"]["selector"] == template["metadata"]["labels"]
    assert ports[by_kind["Service"]["spec"]["ports"][0]["targetPort"]] == load_container_settings({}).server.port
    assert container["readinessProbe"]["httpGet"]["path"] == "/readyz"
    assert ports[container["readinessProbe"]["httpGet"]["port"]] == DEFAULT_PORTS["serve"]
    assert parse_serve_arguments(container["args"])["host"] == "0.0.0.0"
