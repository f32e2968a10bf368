"""The rule of Zarr 3.1 for what a reader doesn't know: it is an error, unless it says `"must_understand": false`."""

from __future__ import annotations

from typing import Any, Iterable, Sequence

NUMCODECS = "numcodecs."

# What gpuslab knows at each extension point, with the fields of its configuration.
CHUNK_GRIDS = {"regular": ["chunk_shape"]}
KEY_ENCODINGS = {"default": ["separator"], "v2": ["separator"]}
DATA_TYPES: dict[str, list[str]] = {
    name: []
    for name in (
        *("bool", "float16", "float32", "float64", "complex64", "complex128"),
        *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    )
}
TEXT_TYPES = {
    "bytes": [],
    "fixed_length_utf32": ["length_bytes"],
    "null_terminated_bytes": ["length_bytes"],
    "string": [],
    "variable_length_bytes": [],
}
_CODECS = {
    "bitround": ["keepbits"],
    "blosc": ["blocksize", "clevel", "cname", "shuffle", "typesize"],
    "bytes": ["endian"],
    "crc32c": [],
    "gzip": ["level"],
    "sharding_indexed": ["chunk_shape", "codecs", "index_codecs", "index_location"],
    "transpose": ["order"],
    "vlen-bytes": [],
    "vlen-utf8": [],
    "zstd": ["checksum", "level"],
}
_FIELDS = {
    "group": ["consolidated_metadata"],
    "array": [
        *("shape", "data_type", "chunk_grid", "chunk_key_encoding", "fill_value", "codecs"),
        *("storage_transformers", "dimension_names"),
    ],
}


def require_understood(node: dict[str, Any]) -> None:
    """Raises if the zarr.json of an array or a group has anything unknown that may not be ignored."""
    if node["zarr_format"] != 3 or node["node_type"] not in _FIELDS:
        raise ValueError(f"it is a {node['node_type']!r} of Zarr format {node['zarr_format']!r}")
    _require_known(node, ["zarr_format", "node_type", "attributes", *_FIELDS[node["node_type"]]], "its metadata")
    for transformer in node.get("storage_transformers") or ():
        if not _may_be_ignored(transformer):
            raise _unknown(f"its storage transformer {name_of(transformer)!r}")


def name_of(extension: Any) -> str:
    return extension if isinstance(extension, str) else extension["name"]


def named(extension: object, known: dict[str, list[str]], point: str) -> tuple[str, dict[str, Any]]:
    """The name and configuration of an extension that can't be ignored."""
    name = name_of(extension)
    if name not in known:
        raise _unknown(f"its {point} {name!r}")
    configuration = _configuration(extension)
    _require_known(configuration, known[name], f"its {point} {name!r}")
    return name, configuration


def named_codecs(codecs: Sequence[Any]) -> list[tuple[str, dict[str, Any]]]:
    """The name and configuration of each codec. A known one applies, whatever its must_understand."""
    return [
        (name, _configuration(codec)) if name.startswith(NUMCODECS) else named(codec, _CODECS, "codec")
        for codec, name in zip(codecs, map(name_of, codecs))
        if name in _CODECS or name.startswith(NUMCODECS) or not _may_be_ignored(codec)
    ]


def _configuration(extension: Any) -> dict[str, Any]:
    if isinstance(extension, str):
        return {}
    _require_known(extension, ["name", "configuration", "must_understand"], f"its extension {extension['name']!r}")
    return {**(extension.get("configuration") or {})}


def _may_be_ignored(value: object) -> bool:
    return isinstance(value, dict) and value.get("must_understand") is False


def _require_known(fields: dict[str, Any], known: Iterable[str], owner: str) -> None:
    for name, value in fields.items():
        if name not in known and not _may_be_ignored(value):
            raise _unknown(f"the field {name!r} of {owner}")


def _unknown(what: str) -> ValueError:
    return ValueError(f"gpuslab doesn't know {what}, which may change what the values are (must_understand)")
