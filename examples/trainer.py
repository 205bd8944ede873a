"""Classifying text with transformers' Trainer, with healing.

python examples/trainer.py [MODEL]
moro-tui attach runs/sums
"""

import sys

from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments

from moro_core import with_healing

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForSequenceClassification.from_pretrained(name, num_labels=2, pad_token_id=tokenizer.pad_token_id)
data = [{**tokenizer(f"{a} + {b} is over ten."), "label": int(a + b > 10)} for a in range(12) for b in range(12)]
args = TrainingArguments("runs/sums", num_train_epochs=1, logging_steps=5)

trainer = with_healing(Trainer)(model=model, args=args, train_dataset=data, processing_class=tokenizer)
trainer.train()
