"""Settings: a TOML file, overridden by `SIDSTREAM_<SECTION>__<KEY>` variables."""

import os
import re
import tomllib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    AwareDatetime,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    ValidationError,
    WrapValidator,
    model_validator,
)
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from sidstream.errors import InvalidInput
from sidstream.limits import (
    ATTRIBUTE_NAME_PATTERN,
    MAX_ATTRIBUTES,
    MAX_CODEBOOK_SIZE,
    MAX_DIMENSION,
    MAX_LEVELS,
    RESERVED_ATTRIBUTE_NAMES,
)

_PREFIX = "SIDSTREAM_"
# Kubernetes gives every pod such variables for each Service whose name starts with "sidstream".
_SERVICE_LINK = re.compile(r"[A-Z0-9_]*_(SERVICE_(HOST|PORT)\w*=|PORT_\d+_[A-Z_]+=|PORT=(tcp|udp)://)")
_ADDRESS = re.compile(r"(\[[\w:.%]+\]|[\w.-]+)(:(?P<port>\d{1,5}))?", re.ASCII)


def _split_list(value: Any) -> Any:
    """Parse the strings `[256, 256]` and `256,256` into a list. Return other types unchanged."""
    if isinstance(value, str):
        # Brackets around hex digits and two colons belong to an IPv6 address.
        bracketed = re.fullmatch(r"\[(?![\da-fA-F]*:[\da-fA-F]*:)(.*)\]", value.strip(), re.DOTALL)
        return [
            element.strip().strip("\"'")
            for element in (bracketed[1] if bracketed else value).split(",")
            if element.strip()
        ]
    return value


def _split_mapping(value: Any) -> Any:
    """Parse the strings `a=b,c=d`, `{a = "b"}` and `{"a": "b"}` into a dict. Return other types unchanged."""
    if not isinstance(value, str):
        return value
    pairs = [re.split("[=:]", pair, maxsplit=1) for pair in value.strip().strip("{}").split(",") if pair.strip()]
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError("expected NAME=VALUE, with commas between several")
    return {name.strip().strip("\"'"): text.strip().strip("\"'") for name, text in pairs}


def _check_attribute_name(name: str) -> str:
    if not re.fullmatch(ATTRIBUTE_NAME_PATTERN, name) or name in RESERVED_ATTRIBUTE_NAMES:
        reserved_names = ", ".join(sorted(RESERVED_ATTRIBUTE_NAMES))
        raise ValueError(f"an attribute name must match {ATTRIBUTE_NAME_PATTERN}, and be none of {reserved_names}")
    return name


def _check_address(text: str) -> str:
    """Accept only HOST[:PORT]. Errors and `status` print addresses, so they must not contain a password."""
    address = re.sub(r"^\w+://", "", text)
    if not (match := _ADDRESS.fullmatch(address)) or int(match["port"] or 0) > 65_535:
        raise ValueError("expected HOST:PORT, with commas between several")
    return address


def _check_registry_url(secret: SecretStr) -> SecretStr:
    """Reject an unescaped / ? or # in the password: part of it would parse as the host, which errors print."""
    with suppress(ValueError):
        url = urlsplit(secret.get_secret_value())
        is_valid = url.hostname and url.port != 0 and not ("@" in url.path or url.query or url.fragment)
        if url.scheme in ("http", "https") and is_valid:
            return secret
    raise ValueError("expected http[s]://[user:password@]host[:port], with special characters percent-encoded")


def _check_token(secret: SecretStr) -> SecretStr:
    if not re.fullmatch(r"[!-~]{16,1024}", secret.get_secret_value()):
        raise ValueError("expected 16 to 1024 ASCII characters without whitespace; try `openssl rand -hex 32`")
    return secret


def _check_interactions_format(text: str) -> str:
    if text not in ("sequences", "user-sequences") and "," not in text:
        raise ValueError("expected sequences, user-sequences, or column names such as user,item,rating,timestamp")
    return text


def _check_start_from(value: Any, validate: Callable[[Any], Any]) -> Any:
    # pydantic would parse a year or a Kafka offset as a Unix timestamp.
    if not str(value).isdigit():
        with suppress(ValidationError):
            return validate(value)
    raise ValueError("expected earliest, latest, or a time with its zone, such as 2026-03-01T02:00:00Z")


_TopicKind = Literal["embeddings", "sids", "remaps", "dead-letters"]
_Mechanism = Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER", "AWS_MSK_IAM"]
_CommaSeparated = BeforeValidator(_split_list)
_Lower = BeforeValidator(lambda value: str(value).lower())
_Upper = BeforeValidator(lambda value: str(value).upper())
_Addresses = Annotated[tuple[Annotated[str, AfterValidator(_check_address)], ...], _CommaSeparated]
_Topic = Annotated[str, Field(pattern=r"^[A-Za-z0-9._-]{1,249}$")]
_AttributeName = Annotated[str, AfterValidator(_check_attribute_name)]
_AttributeType = Annotated[Literal["bool", "keyword", "keywords", "number"], _Lower]
_NameValuePairs = BeforeValidator(_split_mapping)
_CodebookSize = Annotated[int, Field(ge=2, le=MAX_CODEBOOK_SIZE)]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, hide_input_in_errors=True)


class IndexSettings(_Section):
    name: str = Field(default="default", pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,99}$")
    dimension: int | None = Field(default=None, ge=1, le=MAX_DIMENSION)
    model: str | None = Field(default=None, min_length=1)
    codebook_sizes: Annotated[tuple[_CodebookSize, ...], _CommaSeparated] = Field(
        default=(256, 256, 256, 256), min_length=2, max_length=MAX_LEVELS
    )
    split_threshold: int = Field(default=32, ge=2)
    reissue_on_split: bool = False
    neighbours: int = Field(default=1, ge=1, le=32)
    attributes: Annotated[dict[_AttributeName, _AttributeType], _NameValuePairs] = Field(
        default={}, max_length=MAX_ATTRIBUTES
    )

    @classmethod
    def from_name(cls, name: str, model: str | None = None) -> Self:
        try:
            return cls(name=name, model=model)
        except ValidationError:
            raise InvalidInput(f"{name!r} is not an index name: use letters, digits, '.', '_' and '-'") from None


class InteractionsSettings(_Section):
    """How to read interactions. Each field is also a command-line option and an argument of `SemanticIds.fit`."""

    interactions_format: Annotated[str, AfterValidator(_check_interactions_format)] | None = None
    user_column: str | None = None
    item_column: str | None = None
    time_column: Annotated[tuple[str, ...], _CommaSeparated] = ()
    time_format: str | None = None
    history_column: str | None = None
    anonymous_users: Annotated[tuple[Annotated[str, BeforeValidator(str)], ...], _CommaSeparated] | None = None
    skip_missing_times: bool = False


class BuildSettings(InteractionsSettings):
    seed: int = Field(default=0, ge=0, lt=2**32)
    method: Annotated[Literal["ward", "paper-kmeans", "paper-agglomerative"], _Lower] = "ward"
    schedule: Annotated[tuple[_CodebookSize, ...], _CommaSeparated] = ()
    interactions: Path | None = None
    dask_scheduler: str | None = None
    shard_items: int | None = Field(default=None, ge=1000)


class KafkaSettings(_Section):
    bootstrap_servers: _Addresses = Field(default=("localhost:9092",), min_length=1)
    embeddings_topic: _Topic | None = None
    sids_topic: _Topic | None = None
    remaps_topic: _Topic | None = None
    dead_letters_topic: _Topic | None = None
    input_partitions: int = Field(default=1, ge=1)
    replication_factor: int | None = Field(default=None, ge=1, le=32_767)
    start_from: Annotated[Literal["earliest", "latest"] | AwareDatetime | None, WrapValidator(_check_start_from)] = None
    group_id: str | None = None
    timeout_seconds: float = Field(default=10, ge=1)
    api_version: Annotated[tuple[int, ...], _CommaSeparated] = ()
    security_protocol: Annotated[Literal["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"], _Upper] = "PLAINTEXT"
    sasl_mechanism: Annotated[_Mechanism, _Upper] = "SCRAM-SHA-512"
    sasl_username: str | None = None
    sasl_password: SecretStr | None = None
    # Errors print the host, so the pattern excludes a password.
    sasl_token_url: str | None = Field(default=None, pattern=r"^(https?://[\w.:\[\]-]+(/[^@\s]*)?|file:///.+)$")
    sasl_scope: str | None = None
    sasl_extensions: Annotated[tuple[Annotated[str, Field(pattern=r"^[A-Za-z]+=[ -~]+$")], ...], _CommaSeparated] = ()
    aws_region: str | None = Field(default=None, pattern=r"^[a-z0-9-]+$")
    ssl_cafile: Path | None = None
    ssl_certfile: Path | None = None
    ssl_keyfile: Path | None = None
    ssl_password: SecretStr | None = None

    @model_validator(mode="after")
    def _check_credentials(self) -> Self:
        uses_sasl = self.security_protocol.startswith("SASL")
        required = ["sasl_username", "sasl_password"]
        if self.sasl_mechanism == "AWS_MSK_IAM":
            required = ["aws_region"]
        elif self.sasl_mechanism == "OAUTHBEARER":
            required = ["sasl_token_url", *(required if str(self.sasl_token_url).startswith("http") else [])]
        if uses_sasl and not all(getattr(self, name) for name in required):
            raise ValueError(f"{self.security_protocol} needs {' and '.join(required)} for {self.sasl_mechanism}")
        if (self.sasl_username or self.sasl_password or self.sasl_token_url or self.aws_region) and not uses_sasl:
            raise ValueError("a SASL login needs security_protocol SASL_SSL or SASL_PLAINTEXT")
        if (self.ssl_cafile or self.ssl_certfile) and not self.security_protocol.endswith("SSL"):
            raise ValueError("certificates need security_protocol SSL or SASL_SSL")
        if self.ssl_keyfile and not self.ssl_certfile:
            raise ValueError("ssl_keyfile needs ssl_certfile")
        return self


class InputSettings(_Section):
    id_field: str | None = Field(default=None, min_length=1)
    vector_field: str = Field(default="embedding", min_length=1)
    attribute_fields: Annotated[dict[_AttributeName, Annotated[str, Field(min_length=1)]], _NameValuePairs] = {}
    ignore_fields: Annotated[tuple[str, ...], _CommaSeparated] = ()
    key_format: Annotated[Literal["text", "integer", "json", "registry", "ignore"], _Lower] | None = None
    key_field: str | None = Field(default=None, min_length=1)
    envelope: Annotated[Literal["debezium", "debezium-mongodb"], _Lower] | None = None
    delete_field: str | None = Field(default=None, min_length=1)
    delete_values: Annotated[tuple[Annotated[str, _Lower], ...], _CommaSeparated] = ()
    raw_vectors: bool = False
    byte_order: Annotated[Literal["little", "big"], _Lower] = "little"
    registry_url: Annotated[SecretStr, AfterValidator(_check_registry_url)] | None = None
    registry_cafile: Path | None = None
    registry_certfile: Path | None = None
    registry_keyfile: Path | None = None

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.delete_values and not self.delete_field:
            raise ValueError("delete_values needs delete_field")
        if self.key_field and self.key_format not in ("json", "registry"):
            raise ValueError("key_field needs key_format json or registry")
        if self.key_format == "registry" and not self.registry_url:
            raise ValueError("key_format registry needs registry_url")
        if self.raw_vectors and (self.envelope or self.id_field or self.delete_field or self.attribute_fields):
            raise ValueError("raw vectors have no envelope, id_field, delete_field or attribute_fields")
        return self


class RedisSettings(_Section):
    url: SecretStr = SecretStr("redis://localhost:6379/0")
    cluster: bool = False
    sentinels: _Addresses = ()
    sentinel_username: str | None = None
    sentinel_password: SecretStr | None = None
    timeout_seconds: float = Field(default=5, gt=0)

    @model_validator(mode="after")
    def _check_topology(self) -> Self:
        if self.cluster and self.sentinels:
            raise ValueError("set cluster or sentinels, not both")
        return self


class StorageSettings(_Section):
    url: SecretStr | None = None
    flush_seconds: float = Field(default=60, gt=0)
    keep_replaced_seconds: float = Field(default=3600, ge=0)

    def require_url(self) -> str:
        if self.url is None or not self.url.get_secret_value():
            raise InvalidInput(f"set {_PREFIX}STORAGE__URL to a durable directory or an s3:// URL")
        return self.url.get_secret_value()


class WriterSettings(_Section):
    lease_seconds: float = Field(default=10, ge=1)
    batch_size: int = Field(default=6000, ge=1, le=8000)
    max_log_bytes: int = Field(default=128 << 20, ge=1 << 10)
    publish_neighbours: bool = True
    hnsw_m: int = Field(default=32, ge=4, le=256)
    hnsw_ef_construction: int = Field(default=100, ge=8, le=4096)
    hnsw_ef: int = Field(default=36, ge=4, le=1024)


class CompactionSettings(_Section):
    interval_seconds: float = Field(default=7 * 86_400, gt=0)
    check_seconds: float = Field(default=30, gt=0)
    auto_promote: bool = True
    max_silhouette_drop: float = 0.005
    min_silhouette_gain: float = 0.01
    max_churn_without_gain: float = Field(default=0.2, ge=0, le=1)
    max_replaced_share: float = Field(default=0.25, ge=0, le=1)
    retire_after_seconds: float = Field(default=7 * 86_400, ge=0)
    max_live_versions: int = Field(default=8, ge=3)


class ServerSettings(_Section):
    host: str = Field(default="127.0.0.1", min_length=1)
    port: int = Field(default=8470, ge=0, le=65_535)
    token: Annotated[SecretStr, AfterValidator(_check_token)] | None = None
    # An idle replica's staleness reaches a little over one second.
    max_staleness_seconds: float = Field(default=30, ge=2)
    ssl_certfile: Path | None = None
    ssl_keyfile: Path | None = None

    @model_validator(mode="after")
    def _check_certificate(self) -> Self:
        if self.ssl_keyfile and not self.ssl_certfile:
            raise ValueError("ssl_keyfile needs ssl_certfile")
        return self


class MetricsSettings(_Section):
    host: str = "127.0.0.1"
    # The default differs by service, so that a writer and a compactor can share a machine.
    port: int | None = Field(default=None, ge=0, le=65_535)


class LogSettings(_Section):
    level: Annotated[Literal["debug", "info", "warning", "error"], _Lower] = "info"
    format: Annotated[Literal["text", "json"], _Lower] = "text"


class Settings(BaseSettings):
    """All settings, by section. docs/operations/settings.md documents them."""

    model_config = SettingsConfigDict(
        env_prefix=_PREFIX,
        env_nested_delimiter="__",
        env_ignore_empty=True,
        enable_decoding=False,
        extra="forbid",
        frozen=True,
        hide_input_in_errors=True,
    )

    index: IndexSettings = IndexSettings()
    build: BuildSettings = BuildSettings()
    kafka: KafkaSettings = KafkaSettings()
    input: InputSettings = InputSettings()
    redis: RedisSettings = RedisSettings()
    storage: StorageSettings = StorageSettings()
    writer: WriterSettings = WriterSettings()
    compaction: CompactionSettings = CompactionSettings()
    server: ServerSettings = ServerSettings()
    metrics: MetricsSettings = MetricsSettings()
    log: LogSettings = LogSettings()

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return env_settings, init_settings

    def get_topic(self, kind: _TopicKind) -> str:
        configured: str | None = getattr(self.kafka, f"{kind.replace('-', '_')}_topic")
        return configured or f"sidstream.{self.index.name}.{kind}"

    @property
    def topics(self) -> list[str]:
        return [self.get_topic(kind) for kind in get_args(_TopicKind)]

    @property
    def consumer_group(self) -> str:
        return self.kafka.group_id or f"sidstream.{self.index.name}"


def load_settings(config: Path | None = None) -> Settings:
    """Read the TOML file `config` and the environment.

    Raises:
        InvalidInput: for an unknown or invalid setting. The message names the key but never its value, which may be
            a secret.
    """
    for variable, value in os.environ.items():
        section, separator, _ = variable.upper().removeprefix(_PREFIX).lower().partition("__")
        is_known = section in Settings.model_fields if separator else _SERVICE_LINK.match(f"{variable}={value}")
        if variable.upper().startswith(_PREFIX) and not is_known:
            raise InvalidInput(f"unknown setting {variable}; variables are named {_PREFIX}<SECTION>__<KEY>")
    try:
        sections = tomllib.loads(config.read_text("utf-8-sig")) if config else {}
    except (OSError, ValueError, RecursionError) as error:
        raise InvalidInput(f"cannot read {config}: {error}") from None
    # Checked here because the constructor takes some names, such as `_env_prefix`, as options of its own.
    if unknown := sections.keys() - Settings.model_fields.keys():
        raise InvalidInput(f"unknown setting {min(unknown)}")
    try:
        return Settings(**sections)
    except ValidationError as error:
        raise _convert_validation_error(error) from None


def _convert_validation_error(error: ValidationError, *section: str) -> InvalidInput:
    detail = error.errors()[0]
    key = ".".join(map(str, (*section, *detail["loc"])[:2]))
    if detail["type"] == "extra_forbidden":
        return InvalidInput(f"unknown setting {key}")
    return InvalidInput(f"setting {key}: {detail['msg'].removeprefix('Value error, ')}")


def resolve_settings(settings: Settings | Path | str | None) -> Settings:
    return settings if isinstance(settings, Settings) else load_settings(Path(settings) if settings else None)


def create_settings(
    index: str, bootstrap_servers: str | None, storage_url: str | None = None, model: str | None = None
) -> Settings:
    """Create settings from Python API arguments. Environment variables do not override them."""
    try:
        kafka = KafkaSettings.model_validate({"bootstrap_servers": bootstrap_servers} if bootstrap_servers else {})
    except ValidationError as error:
        raise _convert_validation_error(error, "kafka") from None
    return Settings.model_construct(
        index=IndexSettings.from_name(index, model or None),
        kafka=kafka,
        storage=StorageSettings.model_validate({"url": storage_url}),
    )
