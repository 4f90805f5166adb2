"""Removes from an answer the values that a later release has added, for which msgspec would refuse the whole answer."""

from typing import Any

from msgspec import inspect


class UnknownValueError(ValueError):
    """A field has a value that this release does not know."""


def without_unknown(value: Any, kind: inspect.Type) -> Any:
    """Drops each entry of a list or a table that has an unknown name or tag, such as a new cause of a miss."""
    if isinstance(kind, inspect.LiteralType) and value not in kind.values:
        raise UnknownValueError(value)
    if isinstance(kind, inspect.ListType) and isinstance(value, list):
        return [without_unknown(item, kind.item_type) for item in value if _is_known(item, kind.item_type)]
    if isinstance(kind, inspect.DictType) and isinstance(value, dict):
        known = (key for key in value if _is_known(key, kind.key_type) and _is_known(value[key], kind.value_type))
        return {key: without_unknown(value[key], kind.value_type) for key in known}
    if isinstance(kind, inspect.UnionType) and isinstance(value, dict | list):
        return _of_union(value, kind)
    if isinstance(kind, inspect.StructType) and isinstance(value, dict):
        types = {field.encode_name: field.type for field in kind.fields}
        return {key: without_unknown(item, types[key]) if key in types else item for key, item in value.items()}
    return value


def _of_union(value: Any, kind: inspect.UnionType) -> Any:
    structs = [each for each in kind.types if isinstance(each, inspect.StructType)]
    for struct in structs if isinstance(value, dict) else ():
        if struct.tag_field is None or value.get(struct.tag_field) == struct.tag:
            return without_unknown(value, struct)
    if structs and isinstance(value, dict):
        raise UnknownValueError(value)
    return value


def _is_known(value: Any, kind: inspect.Type) -> bool:
    try:
        without_unknown(value, kind)
    except UnknownValueError:
        return False
    return True
