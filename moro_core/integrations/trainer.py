"""`with_healing`, for transformers' Trainer and its subclasses."""

from typing import Any, ClassVar, TypeVar, Unpack, cast

from moro_core.integrations.options import HealingOptions, Options
from moro_core.integrations.trainer_evaluation import healing_evaluation
from moro_core.integrations.trainer_run import TrainerRun
from moro_core.integrations.trainer_watch import obstacle_in, watching

T = TypeVar("T", bound=type)


def with_healing(trainer_class: T, /, **options: Unpack[HealingOptions]) -> T:
    """A subclass of `trainer_class` that heals its run, and records it in `args.output_dir` for the monitor."""
    if not isinstance(trainer_class, type) or not hasattr(trainer_class, "get_batch_samples"):
        raise TypeError("with_healing() takes transformers' Trainer or a subclass: with_healing(Trainer)(model=...).")
    bases = (trainer_class,) if issubclass(trainer_class, _Healing) else (_Healing, trainer_class)
    namespace = {"_moro_options": Options(options, "with_healing"), "__doc__": trainer_class.__doc__}
    return cast(T, type(trainer_class.__name__, bases, namespace))


class _Healing:
    _moro_options: ClassVar[Options]
    _moro_run: TrainerRun | None = None

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **keywords: Any) -> Any:
        train = super().train  # type: ignore[misc]
        if obstacle := obstacle_in(self, trial=keywords.get("trial", next(iter(arguments), None))):
            with watching(self, self._moro_options, obstacle):
                return train(resume_from_checkpoint, *arguments, **keywords)
        self._moro_run = run = TrainerRun(self, self._moro_options, resume_from_checkpoint)
        try:
            with run.in_place():
                return train(run.trainers_checkpoint, *arguments, **keywords)
        finally:
            del self._moro_run

    def evaluation_loop(self, *arguments: Any, **keywords: Any) -> Any:
        evaluate = super().evaluation_loop  # type: ignore[misc]
        if obstacle_in(self, trial=None):
            return evaluate(*arguments, **keywords)
        with healing_evaluation(
            self, self._moro_options, self._moro_run.surroundings if self._moro_run else None
        ) as healing:
            return healing.run(lambda: evaluate(*arguments, **keywords))
