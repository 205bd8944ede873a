"""Where the time of a few steps goes on a CPU, as a Markdown table.

python benchmarks/profile_steps.py DATA [--model NAME] [--steps N] [--set section.key=value]...
"""

import re
import tempfile
import time
from collections import Counter
from pathlib import Path

from contenders import settings_of
from speed import job_of, parser_of_a_job

from moro_core.heap import restart_with_a_tight_heap

KINDS = {
    "Matrix products by oneDNN (the model's)": "_linear_pointwise",
    "Other matrix products (the adapter's, and without oneDNN the model's)": r"mm_?$",
    "Attention": "attention",
    "Softmax of the logits": "softmax|nll_loss",
    "Optimizer and clipping": "adam|foreach",
    "Copies and fills": "copy_|cat$|fill_|zero_|index",
    "Elementwise": r"^aten::(mul|add|sub|div|neg|silu|pow|mean|sum|linalg|rsqrt|cos|sin)",
}


def main() -> None:
    restart_with_a_tight_heap()
    import torch

    from moro_core.engine.trainer import Trainer
    from moro_core.launch.job import Job
    from moro_core.launch.session import run_job
    from moro_core.run.directory import RunDirectory

    job, train, seconds = job_of(parser_of_a_job(__doc__, steps=2).parse_args()), Trainer.train, Counter[str]()

    def profiled(loop: Trainer) -> None:
        with torch.profiler.profile() as profile:
            began = time.perf_counter()
            train(loop)
            rest = time.perf_counter() - began
        for row in profile.key_averages():
            if kind := next((kind for kind, pattern in KINDS.items() if re.search(pattern, row.key)), None):
                seconds[kind] += row.self_cpu_time_total / 1e6
        seconds["Python, autograd, allocation and the profiler"] = rest - seconds.total()

    Trainer.train = profiled
    with tempfile.TemporaryDirectory() as folder:
        run_job(Job(settings_of(job, {}), RunDirectory(Path(folder, "run"))))
    print("| | Seconds | Share |\n|---|---|---|")
    for kind, spent in (+seconds).most_common():
        print(f"| {kind} | {spent:.1f} | {spent / seconds.total():.0%} |")


if __name__ == "__main__":
    main()
