"""Any `state_dict` as strict JSON and named tensors, so that a script's checkpoints need no pickle either."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

_PLAIN = (type(None), bool, int, float, str, Tensor, np.ndarray, np.generic, list, tuple, Mapping)


def to_outline(value: Any, tensors: dict[str, Tensor], name: str) -> Any:
    """Adds its tensors to `tensors`. A key that holds code, such as a scheduler's function, is left out."""
    if isinstance(value, Tensor):
        tensors[name] = value.detach()
        return {"tensor": name}
    if isinstance(value, Mapping):
        pairs = [(key, part) for key, part in value.items() if isinstance(part, _PLAIN)]
        kind = "counter" if isinstance(value, Counter) else "dict"
        return {kind: [[to_outline(key, {}, ""), to_outline(part, tensors, f"{name}/{key}")] for key, part in pairs]}
    if isinstance(value, list | tuple):
        parts = [to_outline(part, tensors, f"{name}/{place}") for place, part in enumerate(value)]
        return parts if isinstance(value, list) else {"tuple": parts}
    if isinstance(value, np.ndarray):
        return {"array": [value.dtype.str, to_outline(value.tolist(), tensors, name)]}
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    return value if isinstance(value, _PLAIN) else None


def from_outline(outline: Any, tensors: Mapping[str, Tensor]) -> Any:
    if isinstance(outline, list):
        return [from_outline(part, tensors) for part in outline]
    if not isinstance(outline, dict):
        return outline
    [(kind, content)] = outline.items()
    match kind, from_outline(content, tensors):
        case "tensor", name:
            return tensors[name]
        case "array", [dtype, values]:
            return np.array(values, dtype)
        case "counter", pairs:
            return Counter(dict(pairs))
        case _, parts:
            return {"dict": dict, "tuple": tuple, "float": float}[kind](parts)
