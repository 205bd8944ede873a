"""What transformers' causal language models do not all do: hide the future, shift labels, take padding on the right."""

from typing import Any

import torch
from torch import Tensor

from moro_core.errors import BadInput
from moro_core.gradients import distance
from moro_core.model.inputs import IGNORED
from moro_core.model.language_model import LanguageModel
from moro_core.model.loss import OwnLoss
from moro_core.text import first_line

# The second row is the first half of the first one, and padded. A loss that shifts these labels finds none, and is NaN.
_TRIAL = {
    "input_ids": [[11, 12, 13, 14], [11, 12, 12, 12]],
    "attention_mask": [[1, 1, 1, 1], [1, 1, 0, 0]],
    "labels": [[11, IGNORED, IGNORED, IGNORED], [IGNORED] * 4],
}
_SEEN = 1e-3  # of the gradient that the earlier tokens get
_ROUNDING = 0.02
_NAME_ANOTHER = "Name a model that generates text."


def check_forward(model: LanguageModel, name: str, *, refuses: bool) -> None:
    """Run a few tokens, and work around a model that does not shift its labels or misreads a mask.

    If it `refuses`, a model that sees later tokens is an error: it would learn to copy them, at a loss near zero.
    """
    lookups: list[tuple[Tensor, Tensor]] = []

    def note(_layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        lookups.append((inputs[0], output.detach().requires_grad_()))
        return lookups[-1][1].clone()

    trial = {key: torch.tensor(rows, device=model.device) for key, rows in _TRIAL.items()}
    model.use_dropout(False)
    try:
        with model.inner.get_input_embeddings().register_forward_hook(note), model.autocast(), torch.enable_grad():
            outputs = model.inner(**trial, use_cache=False)
        whole, padded = outputs.logits.float()
        sees_later_tokens = refuses and bool(lookups) and _sees_later_tokens(trial["input_ids"][0], whole, *lookups[0])
    except (ValueError, TypeError, AttributeError, LookupError, AssertionError) as error:  # it may want an image
        raise BadInput(
            f"model.name: {name} fails a trial on a few tokens of text ({first_line(error)}). {_NAME_ANOTHER}"
        ) from None
    if sees_later_tokens:
        raise BadInput(
            f"model.name: {name} lets each token see the later ones, so it cannot learn to predict them. "
            f"{_NAME_ANOTHER}"
        )
    if outputs.loss is not None and outputs.loss > 0:
        model.criterion = OwnLoss(model.inner, shifts_labels=False)
    if distance(padded[:2].detach(), whole[:2].detach()) > _ROUNDING:
        model.masks_padding = False


def _sees_later_tokens(ids: Tensor, logits: Tensor, looked_up: Tensor, embeddings: Tensor) -> bool:
    """Return whether the second position's logits depend on later tokens. A model may transpose or extend its input."""
    [gradient] = torch.autograd.grad(logits[1, ids[2]], embeddings)
    earlier, later = (gradient[torch.isin(looked_up, part)].float().norm() for part in ids.split(2))
    return bool(later > _SEEN * earlier)
