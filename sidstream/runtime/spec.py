"""An index's immutable properties: created from the settings once, and validated against them afterwards."""

import uuid

from sidstream.errors import InvalidInput
from sidstream.serde.attributes import AttributeSchema, merge_attribute_schemas
from sidstream.settings import IndexSettings, Settings
from sidstream.storage.model import IndexSpec


def require_dimension(settings: IndexSettings) -> int:
    if settings.dimension is None:
        raise InvalidInput(
            f"index {settings.name!r} does not exist yet; set SIDSTREAM_INDEX__DIMENSION to start it empty, "
            "or run `sidstream load FILE`"
        )
    return settings.dimension


def create_spec(settings: IndexSettings, sids_topic_id: str | None) -> IndexSpec:
    """The UUID derives from the empty SID topic's id, so a delayed concurrent creator writes no foreign record."""
    index_uuid = uuid.uuid5(uuid.NAMESPACE_URL, f"{sids_topic_id}/{settings.name}") if sids_topic_id else uuid.uuid4()
    return IndexSpec(
        uuid=str(index_uuid),
        name=settings.name,
        dimension=require_dimension(settings),
        model=settings.model,
        codebook_sizes=settings.codebook_sizes,
        reissue_on_split=settings.reissue_on_split,
    )


def check_spec(spec: IndexSpec, settings: IndexSettings) -> None:
    """Raise InvalidInput if an explicit setting differs from `spec`. An omitted one takes the stored value."""
    for name in ("dimension", "model", "codebook_sizes", "reissue_on_split"):
        configured = getattr(settings, name)
        stored = getattr(spec, name)
        if name in settings.model_fields_set and configured != stored:
            raise InvalidInput(
                f"setting index.{name} is {configured!r}, but index {spec.name!r} was created with {stored!r}; "
                "changing it requires a new index"
            )


def check_attribute_settings(stored_schema: AttributeSchema, settings: Settings) -> None:
    """Raise InvalidInput if `settings` change a type of `stored_schema`, or map a field to an undeclared attribute."""
    schema = merge_attribute_schemas(stored_schema, settings.index.attributes)
    if undeclared_names := settings.input.attribute_fields.keys() - schema.keys():
        raise InvalidInput(
            f"input.attribute_fields has {min(undeclared_names)!r}, which index.attributes does not declare"
        )
