"""The keyword arguments of `with_healing` and `healed_steps`."""

from collections.abc import Sequence
from typing import Any, Literal, TypedDict

from moro_core.config.resolve import validate_alone
from moro_core.config.settings import known_keys
from moro_core.config.sources import Given, from_mapping
from moro_core.errors import BadInput
from moro_core.text import did_you_mean
from moro_core.training.drills import Drill


class HealingOptions(TypedDict, total=False):
    """Each is the setting of the same name, with the same default."""

    vram_gb: float | Literal["auto"]
    safety_margin_mb: int
    spike_factor: float
    spike_floor: float
    lr_backoff: float
    clamp: Literal["window", "truncate"]
    clamp_percentile: float
    certify_after: int
    max_rollbacks: int
    save_steps: int
    save_minutes: float
    keep_checkpoints: int
    heartbeat_timeout: float
    inject: Sequence[str]  # fire drills, such as "oom@20"


KEYS = {name: key for key in known_keys() if (name := key.partition(".")[2]) in HealingOptions.__annotations__}


class Options:
    def __init__(self, options: HealingOptions, function: str) -> None:
        """Raises `TypeError` or `ValueError`, as for any wrong argument."""
        values: dict[str, Any] = dict(options)
        drills = values.pop("inject", ())
        if unknown := next((name for name in values if name not in KEYS), None):
            hint = did_you_mean(unknown, KEYS) or f" It takes: {', '.join(HealingOptions.__annotations__)}."
            raise TypeError(f"{function}() has no argument {unknown}.{hint}")
        self.given: list[Given] = from_mapping({KEYS[name]: value for name, value in values.items()}, f"{function}()")
        try:
            self.drills = tuple(map(Drill.parse, [drills] if isinstance(drills, str) else drills))
            validate_alone(self.given)
        except BadInput as problem:
            raise ValueError(str(problem).removeprefix("--")) from None
