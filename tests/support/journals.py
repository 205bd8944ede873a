"""A journal with every type of event in it."""

from typing import get_args

import msgspec

from moro_core.run import events

_SETTINGS = {"project.name": "run", "training.logging_steps": 1, "healing.spike_factor": 3.0, "model.name": "tiny"}


def one_of_each_event():
    """Each field has a plain value of its type, and a step follows each."""
    first, *others, last = (_example(msgspec.inspect.type_info(kind)) for kind in get_args(events.AnyEvent))
    first.settings, first.steered, step = dict(_SETTINGS), {}, _example(msgspec.inspect.type_info(events.Step))
    return [first, *(each for event in others for each in (event, step)), last]


def _example(kind):
    match kind:
        case msgspec.inspect.StructType():
            return kind.cls(**{field.name: _example(field.type) for field in kind.fields})
        case msgspec.inspect.UnionType():
            return _example(kind.types[0])
        case msgspec.inspect.LiteralType():
            return kind.values[0]
        case msgspec.inspect.ListType():
            return [_example(kind.item_type)]
        case msgspec.inspect.TupleType():
            return tuple(map(_example, kind.item_types))
    return {"IntType": 1, "FloatType": 1.5, "StrType": "x", "BoolType": False, "DictType": {}}[type(kind).__name__]
