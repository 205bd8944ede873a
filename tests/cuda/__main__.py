"""Counts what training steps ask of a GPU, on a machine without one, and prints that as JSON.

python -m tests.cuda ['[{"precision": "fp16", "checkpointing": "on"}, ...]']

It needs a CPU build of PyTorch and g++. Each case overrides fields of `steps.Case`.
"""

import ctypes
import json
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path


def let_autograd_run_on_fake_cuda():
    """This must precede the import of torch, and cannot be undone."""
    torch = Path(find_spec("torch").origin).parent
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder, "no_card.so"), Path(__file__).with_name("no_card.cpp")
        linking = ["-L", torch / "lib", f"-Wl,-rpath,{torch / 'lib'}", "-ltorch_cpu", "-lc10"]
        building = ["g++", "-std=c++20", "-fPIC", "-shared", "-I", torch / "include", "-o", library, source]
        subprocess.run([*building, *linking], check=True)
        ctypes.CDLL(library)


if __name__ == "__main__":
    let_autograd_run_on_fake_cuda()
    from tests.cuda.steps import Case, count_a_step

    print(json.dumps([count_a_step(Case(**case)) for case in json.loads(sys.argv[1] if sys.argv[1:] else "[{}]")]))
