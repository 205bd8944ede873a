"""A real training run that needs no download, and meets every level of the ladder. Internal."""

from collections.abc import Callable
from pathlib import Path

from moro_core.config.resolve import resolve
from moro_core.config.sources import Given, from_mapping
from moro_core.demo.conversations import write_conversations
from moro_core.engine.drills import Drill
from moro_core.errors import BadInput
from moro_core.files import atomic_folder
from moro_core.heap import here_to_stay
from moro_core.launch.job import Job
from moro_core.run.directory import RunDirectory
from moro_core.run.reader import recorded_state

_ROOM_FOR_STEPS_MB = 420
_DRILL = Drill("nan", 108)


def prepare_demo(run_dir: Path | None, flags: list[Given], resume: str, drills: tuple[Drill, ...]) -> Callable[[], Job]:
    run = RunDirectory(run_dir or Path("runs/demo").absolute())
    home = run.path / "demo"
    defaults = {
        "project.name": "demo",
        "model.name": str(home / "tiny-llama"),
        "dataset.source": str(home / "orchard.jsonl"),
        "adapter.type": "none",
        "training.device": "cpu",
        "training.batch_size": 4,
        "training.micro_batch_tokens": 65536,  # as on a GPU, so that there is something to split
        "training.learning_rate": 2e-3,
        "training.save_steps": 25,
        "training.eval_steps": 50,
        "healing.exact_rungs": False,  # with them, a row that reaches level 4 would take minutes
        "memory.safety_margin_mb": 256,
    }
    settings = resolve([*from_mapping(defaults, "--demo"), *flags])
    if run.events.exists() and not home.is_dir():
        raise BadInput(f"{run.path} holds a run that is not the demo. Choose another --run-dir.")

    def make_job() -> Job:
        with here_to_stay():
            from moro_core.demo.tiny_model import resting_mb, write_model

        if not home.is_dir():
            try:
                with atomic_folder(home) as draft:
                    write_model(draft / "tiny-llama", write_conversations(draft / "orchard.jsonl"))
            except OSError as error:
                raise BadInput(f"Cannot write to {run.path}: {error.strerror}. Choose another --run-dir.") from None
        if all(item.key != "memory.vram_gb" for item in flags):
            held_mb = resting_mb(home / "tiny-llama", settings.training.device)
            settings.memory.vram_gb = round((held_mb + _ROOM_FOR_STEPS_MB + settings.memory.safety_margin_mb) / 1024, 3)
        if resume == "auto" and recorded_state(run).completed:
            with run.locked():
                run.start_over()
        return Job(settings, run, resume, (*drills, _DRILL))

    return make_job
