"""Validation and serialization of keys and metadata."""

import hashlib
import json
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from imgindex.core.arguments import format_value
from imgindex.core.errors import UsageError

MAX_KEY_BYTES = 16 << 10
MAX_METADATA_BYTES = 64 << 10
MAX_METADATA_DEPTH = 32
MAX_INTEGER_DIGITS = sys.int_info.default_max_str_digits  # the limit of `json`
_INTEGER_LIMIT = 10**MAX_INTEGER_DIGITS

Metadata = dict[str, Any]


def encode_key(key: str) -> bytes:
    """Return `key` as UTF-8, including the lone surrogates that represent undecodable file name bytes."""
    return key.encode("utf-8", "surrogatepass")


def decode_key(encoded: bytes) -> str:
    """Return the key that `encode_key` serialized as `encoded`."""
    return encoded.decode("utf-8", "surrogatepass")


def check_key(key: object) -> str:
    """Return `key` if it is a valid key, or raise `UsageError`."""
    if not isinstance(key, str) or not key or "\0" in key:
        raise UsageError(f"a key must be a non-empty string without NUL characters, got {format_value(key)}")
    if len(key) > MAX_KEY_BYTES or len(encode_key(key)) > MAX_KEY_BYTES:
        raise UsageError(f"the key {key[:40]!r}... is over the limit of {MAX_KEY_BYTES:,} bytes")
    return key


def check_metadata(metadata: Mapping[str, Any] | None) -> Metadata:
    """Return a deep copy of `metadata` as it will be read back, or raise `UsageError` if it is invalid."""
    if metadata is not None and not isinstance(metadata, Mapping):
        raise UsageError(f"metadata must be a mapping, got {type(metadata).__name__}")
    normalized: Metadata = normalize_json(metadata or {}, integral_float_type=float)
    encode_metadata(normalized)
    return normalized


def encode_metadata(metadata: Metadata) -> bytes:
    """Return `metadata` as compact JSON (b"" if empty), or raise `UsageError` over `MAX_METADATA_BYTES`."""
    if not metadata:
        return b""
    encoded = encode_key(json.dumps(metadata, ensure_ascii=False, separators=(",", ":")))
    if len(encoded) > MAX_METADATA_BYTES:
        raise UsageError(f"an image's metadata is over the limit of {MAX_METADATA_BYTES:,} bytes of JSON")
    return encoded


def decode_metadata(encoded: bytes) -> Metadata:
    """Return the metadata that `encode_metadata` serialized as `encoded`."""
    return json.loads(decode_key(encoded)) if encoded else {}


def hash_metadata_field(name: str, value: Any) -> bytes:
    """Return a 16-byte digest of the field `name` with `value`.

    Equal JSON values have equal digests: 7 equals 7.0, but neither "7" nor true.
    """
    return hashlib.blake2b(format_canonical_json({name: value}).encode(), digest_size=16).digest()


def format_canonical_json(value: Any) -> str:
    """Return `value` as JSON text that is the same for equal values."""
    return json.dumps(normalize_json(value, integral_float_type=int), sort_keys=True, separators=(",", ":"))


def normalize_json(value: Any, integral_float_type: type = float, depth: int = 0) -> Any:
    """Return a deep copy of `value` in built-in JSON types, or raise `UsageError`.

    Floats with no fractional part become `integral_float_type`. `depth` is the nesting level of `value`.
    """
    if depth > MAX_METADATA_DEPTH:
        raise UsageError(f"metadata is nested over the limit of {MAX_METADATA_DEPTH} levels")
    if isinstance(value, np.bool_ | np.number):
        value = value.item()
    if isinstance(value, int) and abs(value) >= _INTEGER_LIMIT:
        raise UsageError(f"metadata cannot hold an integer of over {MAX_INTEGER_DIGITS:,} digits")
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float) and value - value == 0:
        return integral_float_type(value) if value.is_integer() else float(value)
    if isinstance(value, list | tuple):
        return [normalize_json(item, integral_float_type, depth + 1) for item in value]
    if isinstance(value, Mapping) and all(isinstance(name, str) for name in value):
        return {name: normalize_json(item, integral_float_type, depth + 1) for name, item in value.items()}
    raise UsageError(
        f"metadata cannot hold {format_value(value)}: use strings, finite numbers, booleans, None, lists, "
        "and mappings with string keys"
    )
