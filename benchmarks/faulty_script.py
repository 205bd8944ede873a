"""A Trainer script that meets one fault at step 35, once. `trainer_under_faults.py` starts it."""

import json
import random
import resource
import signal
import sys
from pathlib import Path
from typing import Any

import psutil
import torch
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

sys.path.append(str(Path(__file__).parents[1]))

from moro_core import with_healing
from moro_core.device.host import trim_heap
from tests.support.disk import fill, free

STEPS, AT, ROOM_MB = 60, 35, 15
variant, fault, folder, disk = *sys.argv[1:3], *map(Path, sys.argv[3:5])


def strike(model: Any) -> None:
    weight = model.lm_head.weight
    match fault:
        case "oom":  # from now on a whole batch does not fit, and a part of one does
            trim_heap()
            limit = psutil.Process().memory_info().data + (ROOM_MB << 20)
            resource.setrlimit(resource.RLIMIT_DATA, (limit, resource.RLIM_INFINITY))
        case "kill" | "freeze" | "hangup":
            signal.raise_signal({"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "hangup": signal.SIGHUP}[fault])
        case "damage":
            for path in (disk / "run").glob("**/*30/*.safetensors"):
                with path.open("r+b") as file:
                    file.seek(path.stat().st_size // 2)
                    file.write(bytes(1 << 16))
            signal.raise_signal(signal.SIGKILL)
        case "disk":
            fill(disk)
        case "nan":
            hook = weight.register_hook(lambda gradient: hook.remove() or gradient * torch.nan)
        case "spike":
            for each in model.parameters():
                each.data += torch.randn(each.shape, generator=torch.Generator().manual_seed(0))


class Faults(TrainerCallback):
    def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        with (folder / "steps").open("a") as steps:
            print(state.global_step, file=steps)
        if state.global_step == AT and not (folder / "struck").exists():
            (folder / "struck").touch()
            strike(model)
        if state.global_step == AT + 10:
            free(disk)


def main() -> None:
    torch.manual_seed(0)
    chance, sizes = random.Random(0), {"hidden_size": 64, "intermediate_size": 1024, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=64, num_hidden_layers=2, use_cache=False, **sizes))
    counting = ([(start + place) % 64 for place in range(32)] for start in chance.choices(range(64), k=16 * STEPS))
    rows = [{"input_ids": ids, "labels": ids} for ids in counting]
    args = TrainingArguments(
        str(disk / "run"),
        per_device_train_batch_size=16,
        num_train_epochs=1,
        learning_rate=1e-3,
        save_steps=10,
        save_total_limit=3,
        auto_find_batch_size=variant == "auto_find_batch_size",
        use_cpu=True,
        disable_tqdm=True,
    )
    options = {"heartbeat_timeout": 4, "safety_margin_mb": 0}
    trainer = (with_healing(Trainer, **options) if variant == "moro" else Trainer)(
        model, args, train_dataset=rows, callbacks=[Faults()]
    )
    trainer.train(resume_from_checkpoint=None if variant == "moro" else get_last_checkpoint(args.output_dir))
    save_file(model.state_dict(), folder / "weights.safetensors")
    ids = torch.tensor([rows[0]["input_ids"]])
    result = {"loss": model(ids, labels=ids).loss.item(), "batch": trainer._train_batch_size}
    (folder / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
