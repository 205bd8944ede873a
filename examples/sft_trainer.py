"""Fine-tuning with TRL's SFTTrainer and LoRA, with healing.

python examples/sft_trainer.py [MODEL]
moro-tui attach runs/tables
"""

import sys

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

from moro_core import with_healing

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
data = Dataset.from_list([{"prompt": f"{a} x {b} =", "completion": f" {a * b}"} for a in range(12) for b in range(12)])
args = SFTConfig("runs/tables", num_train_epochs=1, learning_rate=2e-4, bf16=torch.cuda.is_available())

HealingSFTTrainer = with_healing(SFTTrainer, spike_factor=4)
trainer = HealingSFTTrainer(model=name, args=args, train_dataset=data, peft_config=LoraConfig(task_type="CAUSAL_LM"))
trainer.train()
trainer.save_model()
