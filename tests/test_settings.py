"""Settings from a file and from variables, and the two documents that list them."""

import json
import re
import tomllib
import traceback
from pathlib import Path

import pytest
from pydantic import SecretStr

from sidstream.errors import InvalidInput
from sidstream.settings import Settings, create_settings, load_settings

ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "config" / "sidstream.toml"
SECRET = "hunter2"


@pytest.fixture
def load(tmp_path, monkeypatch):
    def load(text=None, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name if "sidstream_" in name.lower() else f"SIDSTREAM_{name}", value)
        path = tmp_path / "sidstream.toml"
        path.write_bytes(text if isinstance(text, bytes) else (text or "").encode())
        return load_settings(None if text is None else path)

    return load


def get_defaults():
    """Map each `section.key` to its default, as a JSON value."""
    return {
        f"{section}.{key}": value.get_secret_value() if isinstance(value, SecretStr) else json.loads(json.dumps(value))
        for section, values in Settings().model_dump().items()
        for key, value in values.items()
    }


def test_variables_override_the_file_key_by_key(load):
    text = '\ufeff[index]\nname = "file"\ndimension = 8\ncodebook_sizes = [4, 4, 4]\n[writer]\nbatch_size = 5'
    settings = load(text, INDEX__NAME="variable", INDEX__CODEBOOK_SIZES="8,8")
    assert (settings.index.name, settings.index.dimension, settings.writer.batch_size) == ("variable", 8, 5)
    assert settings.index.codebook_sizes == (8, 8)
    assert settings.get_topic("dead-letters") == "sidstream.variable.dead-letters"
    # Unset fields take the stored values of an existing index.
    assert settings.index.model_fields_set == {"name", "dimension", "codebook_sizes"}


def test_an_empty_variable_is_not_set(load):
    settings = load("[index]\ndimension = 8", INDEX__DIMENSION="", INDEX__MODEL="", KAFKA__SASL_PASSWORD="")
    assert (settings.index.dimension, settings.kafka.sasl_password) == (8, None)
    assert settings.index.model_fields_set == {"dimension"}


def test_variable_names_and_choices_are_case_insensitive_but_values_keep_their_case(load):
    settings = load(
        sidstream_Index__name="Shop", LOG__LEVEL="DEBUG", LOG__FORMAT="Json", KAFKA__SECURITY_PROTOCOL="ssl"
    )
    assert (settings.index.name, settings.log.level, settings.log.format) == ("Shop", "debug", "json")
    assert settings.kafka.security_protocol == "SSL"


@pytest.mark.parametrize("text", ["a:1,[::1]:2", " a:1 , [::1]:2, ", '["a:1", "[::1]:2"]', "SSL://a:1,[::1]:2"])
def test_lists_of_addresses(load, text):
    assert load(KAFKA__BOOTSTRAP_SERVERS=text).kafka.bootstrap_servers == ("a:1", "[::1]:2")


def test_a_list_that_starts_with_an_ipv6_address(load):
    assert load(REDIS__SENTINELS="[::1]:2,[::2]").redis.sentinels == ("[::1]:2", "[::2]")


@pytest.mark.parametrize("text", ["8,16", "[8, 16]", " [ 8,16, ] "])
def test_lists_of_numbers(load, text):
    assert load(INDEX__CODEBOOK_SIZES=text).index.codebook_sizes == (8, 16)


@pytest.mark.parametrize("text", ["123", "null", "true", "[1]", '{"a": 1}', " a,b "])
def test_a_password_is_not_parsed(load, text):
    assert load(REDIS__SENTINEL_PASSWORD=text).redis.sentinel_password.get_secret_value() == text


def test_the_variables_of_a_kubernetes_service_are_ignored(load):
    links = {"SERVICE_HOST": "10.0.0.1", "PORT": "tcp://10.0.0.1:80", "REDIS_PORT_6379_TCP_ADDR": "10.0.0.2"}
    assert load(**links, REDIS_SERVICE_PORT_TCP="6379") == Settings()


@pytest.mark.parametrize(
    ("text", "variables", "expected_message"),
    [
        ("[index]\nnmae = 1", {}, "unknown setting index.nmae"),
        ("[index]\nNAME = 'a'", {}, "unknown setting index.NAME"),
        ("[INDEX]\nname = 'a'", {}, "unknown setting INDEX"),
        ("_env_prefix = 'OTHER_'", {}, "unknown setting _env_prefix"),
        ("index = 3", {}, "setting index"),
        (None, {"INDEX__NMAE": "a"}, "unknown setting index.nmae"),
        (None, {"INDXE__NAME": "a"}, "unknown setting SIDSTREAM_INDXE__NAME"),
        (None, {"METRICS_PORT": "80"}, "unknown setting SIDSTREAM_METRICS_PORT"),
        (None, {"INDEX": "a"}, "unknown setting SIDSTREAM_INDEX"),
        (None, {"INDEX__NAME": "a}b"}, "index.name"),
        (None, {"INDEX__NAME": "a\n"}, "index.name"),
        (None, {"INDEX__CODEBOOK_SIZES": "256"}, "index.codebook_sizes"),
        (None, {"INDEX__CODEBOOK_SIZES": "256,70000"}, "index.codebook_sizes"),
        (None, {"WRITER__LEASE_SECONDS": "inf"}, "writer.lease_seconds"),
        (None, {"KAFKA__BOOTSTRAP_SERVERS": "a:1 b:2"}, "kafka.bootstrap_servers: expected HOST:PORT"),
        (None, {"KAFKA__BOOTSTRAP_SERVERS": "a:99999"}, "kafka.bootstrap_servers"),
        (None, {"KAFKA__SECURITY_PROTOCOL": "SASL_SSL"}, "needs sasl_username"),
        (None, {"KAFKA__SSL_CAFILE": "ca.pem"}, "need security_protocol"),
        (None, {"REDIS__CLUSTER": "yes", "REDIS__SENTINELS": "a:1"}, "not both"),
        (None, {"KAFKA__SASL_PASSWORD": SECRET}, "needs security_protocol"),
        (None, {"KAFKA__SASL_PASWORD": SECRET}, "unknown setting kafka.sasl_pasword"),
        (None, {"KAFKA__SASL_MECHANISM": SECRET}, "kafka.sasl_mechanism"),
        (None, {"REDIS_URL": SECRET}, "unknown setting"),
        (f"[kafka]\nsasl_password = {SECRET}", {}, "line 2"),
        (f'[kafka]\nsasl_password = "{SECRET}\n', {}, "line 2"),
        (f'[kafka]\nsasl_password = "\\q{SECRET}"\n', {}, "line 2"),
        (f'[kafka]\nsasl_password = "{SECRET}\xe9"'.encode("latin-1"), {}, "cannot read"),
        (f'[kafka]\nsasl_password = ["{SECRET}"]', {}, "kafka.sasl_password"),
        (f'[redis]\nurl = {{"{SECRET}" = 1}}', {}, "redis.url"),
        (f'redis = "redis://:{SECRET}@host"', {}, "setting redis"),
    ],
)
def test_an_error_names_the_setting_and_hides_its_value(load, text, variables, expected_message):
    with pytest.raises(InvalidInput, match=re.escape(expected_message)) as error_info:
        load(text, **variables)
    assert "\n" not in str(error_info.value)
    assert SECRET not in "".join(traceback.format_exception(error_info.value)).lower()


def test_errors_name_a_missing_file_and_an_invalid_argument(tmp_path):
    with pytest.raises(InvalidInput, match=r"cannot read .*absent\.toml"):
        load_settings(tmp_path / "absent.toml")
    with pytest.raises(InvalidInput, match=r"kafka\.bootstrap_servers"):
        create_settings("default", "host:port")


def test_printed_settings_hide_every_password(load):
    names = [
        "REDIS__URL",
        "REDIS__SENTINEL_PASSWORD",
        "STORAGE__URL",
        "KAFKA__SASL_PASSWORD",
        "KAFKA__SSL_PASSWORD",
    ]
    settings = load(**dict.fromkeys(names, SECRET), KAFKA__SASL_USERNAME="a", KAFKA__SECURITY_PROTOCOL="SASL_SSL")
    assert SECRET not in f"{settings} {settings!r} {settings.model_dump_json()}"


def test_the_example_file_sets_nothing_and_shows_every_default(load):
    settings = load_settings(EXAMPLE)
    assert settings.model_dump() == Settings().model_dump()
    assert not settings.index.model_fields_set

    def parse_example(pattern):
        sections = tomllib.loads(re.sub(pattern, "", EXAMPLE.read_text(), flags=re.MULTILINE))
        return {f"{name}.{key}": value for name, values in sections.items() for key, value in values.items()}

    assert parse_example(r"^#(?=\w)").keys() == get_defaults().keys()
    assert parse_example(r"^#(?=\w)(?!.*# example)") == {key: v for key, v in get_defaults().items() if v is not None}
    assert load(re.sub(r"(?m)^#(?=\w)", "", EXAMPLE.read_text()), KAFKA__SECURITY_PROTOCOL="SASL_SSL").storage.url


def test_the_reference_has_every_setting_with_its_default():
    rows = re.findall(
        r"^\| `(\w+\.\w+)` \| `?(.*?)`? \|", (ROOT / "docs/operations/settings.md").read_text(), re.MULTILINE
    )
    assert {key: None if text == "none" else json.loads(text) for key, text in rows} == get_defaults()


def test_the_examples_of_the_security_guide_load(load):
    examples = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/operations/security.md").read_text(), re.DOTALL)
    assert examples
    assert all(load(example) != Settings() for example in examples)


@pytest.mark.parametrize("text", ["inStock=bool, price=NUMBER", '{"inStock": "bool", "price": "number"}'])
def test_attributes_in_a_variable(load, text):
    assert load(INDEX__ATTRIBUTES=text).index.attributes == {"inStock": "bool", "price": "number"}


@pytest.mark.parametrize("text", ["price", "price=float", "item_id=keyword", "a-b=bool"])
def test_invalid_attributes_are_rejected(load, text):
    with pytest.raises(InvalidInput, match=r"setting index\.attributes: "):
        load(INDEX__ATTRIBUTES=text)
