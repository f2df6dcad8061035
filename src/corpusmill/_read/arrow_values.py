"""Making the Python values of an Arrow row those that the same record has in JSON."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
import pyarrow as pa

Restore = Callable[[Any], Any]

# A struct has the fields of all rows, and null where a row lacks one. Elsewhere that does no harm,
# and hooks rely on it, but a chat template would write these nulls into the text.
_WRITTEN_AS_JSON = ("tools", "tool_calls", "function_call")


def restorer(kind: Any, drops_nulls: bool = False) -> Restore | None:
    """Return a function for the values of an Arrow type, or None if they are right as they are."""
    if getattr(kind, "extension_name", "") == "arrow.json":
        return _parse
    if pa.types.is_map(kind) and drops_nulls:
        value_of = restorer(kind.item_type, True) or (lambda value: value)
        return lambda pairs: pairs and {key: value_of(value) for key, value in pairs}
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        item = restorer(kind.value_type, drops_nulls)
        return item and (lambda items: items and list(map(item, items)))
    if not pa.types.is_struct(kind):
        return None
    found = {f.name: restorer(f.type, drops_nulls or f.name in _WRITTEN_AS_JSON) for f in kind}
    restorers = {name: restore for name, restore in found.items() if restore}

    def restore_struct(values: dict[str, Any] | None) -> dict[str, Any] | None:
        return values and {
            name: restorers[name](value) if name in restorers else value
            for name, value in values.items()
            if value is not None or not drops_nulls
        }

    return restore_struct if restorers or drops_nulls else None


def _parse(text: str | None) -> Any:
    with suppress(ValueError):
        return text and msgspec.json.decode(text)
    return text
