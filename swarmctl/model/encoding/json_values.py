"""Values as JSON, and back without loss.

Bytes are {"$base64": "..."}. A stored dict that looks like that gets one more `$` on the way out, and loses it on the
way in.
"""

from __future__ import annotations

import base64
import json
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import is_dataclass
from typing import Any

from swarmctl.model.errors import InvalidInput, LimitExceeded

_BYTES = "$base64"
# JSON may leave these raw, but terminals obey them, and some programs end a line at them.
_UNSAFE = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_STAND_IN = "\ud800"
"""For `$base64`, while a value is searched for dicts that look like bytes. No value can hold it."""
_unmarked_json = json.JSONEncoder(
    ensure_ascii=False,
    check_circular=False,
    default=lambda it: {_STAND_IN: base64.b64encode(it).decode()} if isinstance(it, bytes) else vars(it),
).encode


def to_json(value: Any) -> str:
    return _finished(_unmarked_json(value), value)


def to_json_each(values: Sequence[Any]) -> list[str]:
    """Starting the encoder costs as much as a small value does, so it is started once."""
    parted = [_STAND_IN] * (2 * len(values) - 1)
    parted[::2] = values
    texts = _unmarked_json(parted)[1:-1].split(f', "{_STAND_IN}", ')[: len(values)]
    is_finished = (whole := "".join(texts)).isascii() and "\x7f" not in whole and _BYTES not in whole
    return texts if is_finished else list(map(_finished, texts, values))


def _finished(text: str, value: Any) -> str:
    if '$base64": ' in text:  # few values need one more `$`, and that walk is most of the cost
        text = json.dumps(marked(value), ensure_ascii=False)
    elif _STAND_IN in text:
        text = text.replace(f'{{"{_STAND_IN}": ', f'{{"{_BYTES}": ')
    if text.isascii() and "\x7f" not in text:
        return text
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def from_json(text: str) -> Any:
    """It may still hold what can't be stored, such as NaN: `values.encode` refuses that."""
    try:
        return _decoder.decode(text)
    except InvalidInput:
        raise
    except json.JSONDecodeError as error:
        raise InvalidInput(
            f"That is not JSON ({error.msg.removesuffix(' at')} at character {error.pos + 1})."
        ) from None
    except RecursionError:
        raise LimitExceeded("The JSON is nested too deeply. Flatten it.") from None
    except ValueError:
        raise InvalidInput("The JSON holds an integer that needs more than 64 bits. Store it as a string.") from None


def marked(value: Any) -> Any:
    """With its bytes in the form that JSON holds."""
    if value is None or isinstance(value, (str, int, float)):
        return value
    if isinstance(value, dict):
        mark = "$" if len(value) == 1 and _is_mark(next(iter(value))) else ""
        return {mark + name: marked(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [marked(item) for item in value]
    if is_dataclass(value):
        return marked(vars(value))
    return {_BYTES: base64.b64encode(value).decode()} if isinstance(value, bytes) else value


def finite(cell: Any) -> Any:
    """SQL can give an infinity, which JSON can't hold."""
    return None if cell in (math.inf, -math.inf) else cell


def unmarked(pairs: list[tuple[str, Any]]) -> Any:
    """A decoder's `object_pairs_hook`, which undoes `marked`."""
    if len(fields := dict(pairs)) < len(pairs):
        twice = Counter(name for name, _ in pairs).most_common(1)[0][0]
        raise InvalidInput(f"The JSON has the name {twice[:40]!r} twice in one object. Keep one of them.")
    if len(pairs) != 1 or not _is_mark(pairs[0][0]):
        return fields
    [(name, value)] = pairs
    if name != _BYTES:
        return {name[1:]: value}
    try:
        return base64.b64decode(value, validate=True)
    except (TypeError, ValueError):
        raise InvalidInput(f'"{_BYTES}" must hold a string of standard base64, with its padding.') from None


def _is_mark(name: str) -> bool:
    return name.endswith(_BYTES) and name.lstrip("$") == _BYTES[1:]


_decoder = json.JSONDecoder(object_pairs_hook=unmarked)
