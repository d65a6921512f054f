"""Only compat.py may depend on kafka-python's internals."""

import ast
from pathlib import Path

import pytest

import sidstream

PUBLIC_MODULES = {"kafka", "kafka.admin", "kafka.errors", "kafka.net.sasl.oauth", "kafka.partitioner"}
INTERNAL_SUBMODULES = {f"kafka.{name}" for name in ("codec", "consumer", "net", "producer", "protocol", "record")}


def find_internal_uses(source):
    """Return internal kafka modules that `source` imports and, if it imports kafka, others' private attributes."""
    nodes = list(ast.walk(ast.parse(source)))
    modules = set()
    for node in nodes:
        if isinstance(node, ast.Import):
            modules |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            modules |= {node.module, *({f"{node.module}.{a.name}" for a in node.names} & INTERNAL_SUBMODULES)}
    kafka_modules = {module for module in modules if module and module.partition(".")[0] == "kafka"}
    own_methods = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    private_attributes = {
        node.attr
        for node in nodes
        if isinstance(node, ast.Attribute)
        and node.attr.startswith("_")
        and node.attr not in ("_replace", "_asdict", *own_methods)
        and ast.unparse(node.value) not in ("self", "cls")
    }
    return (kafka_modules - PUBLIC_MODULES) | (private_attributes if kafka_modules else set())


@pytest.mark.parametrize(
    "source",
    [
        "import kafka.protocol.parser",
        "lazy from kafka.record.util import encode_varint",
        "from kafka import codec",
        "from kafka import KafkaConsumer\nself._consumer._fetcher",
    ],
)
def test_each_kind_of_internal_use_is_detected(source):
    assert find_internal_uses(source)


def test_only_compat_uses_internals():
    paths = Path(sidstream.__file__).parent.rglob("*.py")
    assert [path.name for path in paths if find_internal_uses(path.read_text())] == ["compat.py"]
