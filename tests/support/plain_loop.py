"""The loop that moro has to agree with."""

import math

import torch
import transformers

from moro_core.data.corpus import SampleOrder
from tests.support.models import byte_tokenizer


def plain_losses(folder, rows, steps, batch, weight_decay=0.0):
    """`rows` are pairs of token ids and the number of them that are not learned."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    matrices, vectors = (
        [weight for weight in model.parameters() if (weight.ndim > 1) == wanted] for wanted in (True, False)
    )
    optimizer = torch.optim.AdamW(
        [{"params": matrices}, {"params": vectors, "weight_decay": 0}], weight_decay=weight_decay
    )
    order, losses = SampleOrder({1: torch.arange(len(rows)).numpy()}, 42, batch), []
    for step in range(1, steps + 1):
        chosen = [rows[index] for index in order.at(step)]
        width = max(len(ids) for ids, _ in chosen)
        inputs = torch.tensor([ids + [0] * (width - len(ids)) for ids, _ in chosen])
        labels = torch.tensor([[-100] * skip + ids[skip:] + [-100] * (width - len(ids)) for ids, skip in chosen])
        mask = torch.tensor([[1] * len(ids) + [0] * (width - len(ids)) for ids, _ in chosen])
        loss = model(input_ids=inputs, attention_mask=mask, labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for group in optimizer.param_groups:
            group["lr"] = 1e-3 * (1 + math.cos(math.pi * (step - 1) / steps)) / 2
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


ALL_WEIGHTS = {"adapter.type": "none", "training.warmup_ratio": 0}


def text_rows(rows):
    tokenizer = byte_tokenizer()
    return [([*tokenizer.encode(row["text"]), tokenizer.eos_token_id], 0) for row in rows]
