"""Tool calls as data sets write them, and as a chat template wants them."""

import json
from typing import Any

from corpusmill._read import records
from corpusmill._read.records import BadRecordError


def _parsed(text: str) -> Any:
    try:
        return records.parse(text.encode(errors="surrogatepass"))
    except BadRecordError:
        return None


def calls_in(text: str) -> list[dict[str, Any]] | None:
    """Read ShareGPT's `function_call` turn, which is the JSON of one call or of a list of them."""
    parsed = _parsed(text)
    calls = parsed if isinstance(parsed, list) else [parsed]
    if not calls or not all(isinstance(call, dict) and "name" in call for call in calls):
        return None
    return [{"type": "function", "function": {"arguments": {}} | call} for call in calls]


def with_arguments_as(calls: Any, wants_text: bool) -> Any:
    """OpenAI's files hold the arguments as a string of JSON, and most templates want an object."""
    if not isinstance(calls, list):
        return calls
    return [_converted(call, wants_text) for call in calls]


def _converted(call: Any, wants_text: bool) -> Any:
    if not isinstance(call, dict):
        return call
    if isinstance(call.get("function"), dict):
        return call | {"function": _converted(call["function"], wants_text)}
    arguments = call.get("arguments")
    if wants_text and isinstance(arguments, dict):
        return call | {"arguments": json.dumps(arguments, ensure_ascii=False)}
    if not wants_text and isinstance(arguments, str):
        parsed = _parsed(arguments or "{}")
        return call | {"arguments": parsed} if isinstance(parsed, dict) else call
    return call
