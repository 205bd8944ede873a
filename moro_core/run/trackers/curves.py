"""What trackers plot."""

from moro_core.run import events
from moro_core.run.rewards import Figures


def points_of(event: events.Event) -> tuple[int, dict[str, float]] | None:
    """Return the step and the values that an event adds to the curves, if it has any."""
    values: dict[str, float | None]
    match event:
        case events.Step():
            values = {
                "train/loss": event.loss,
                "train/learning_rate": event.lr,
                "train/grad_norm": None if event.no_grad_norm else event.grad_norm,
                "train/tokens_per_second": event.tokens / event.seconds if event.seconds else None,
                "train/memory_mb": event.memory_mb,
                **_rewards("train", event),
            }
        case events.Validation():
            values = {"eval/loss": event.loss, **_rewards("eval", event)}
        case events.Heal():
            values = {"healing/level": event.level}
        case _:
            return None
    return event.step, {name: value for name, value in values.items() if value is not None}


def _rewards(group: str, event: events.Step | events.Validation) -> dict[str, float | None]:
    return {f"{group}/{name}": getattr(event, name) for name in Figures.__annotations__}
