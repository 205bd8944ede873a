"""What transformers' causal language models do not all do: hide the future, shift labels, take padding on the right."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from moro_core.errors import BadInput
from moro_core.gradients import distance
from moro_core.model.inputs import IGNORED
from moro_core.text import first_line

_IDS, _LABELS = [[11, 12, 13, 14]], [[11, IGNORED, IGNORED, IGNORED]]  # a loss that shifts these finds none, and is NaN
_PADDED_IDS, _MASK = [[11, 12, 13, 14], [11, 12, 12, 12]], [[1, 1, 1, 1], [1, 1, 0, 0]]
_SEEN = 1e-3  # of the gradient that the earlier tokens get
_ROUNDING = 0.02


class Quirks(NamedTuple):
    """How a model departs from the usual."""

    sees_later_tokens: bool = False  # it would learn to copy them, at a loss near zero
    has_unshifted_labels: bool = False  # as the decoders of Bart and its kin
    misreads_masks: bool = False  # it takes all padding to be on the left


def find_quirks(module: Any, device: torch.device, dtype: torch.dtype, name: str) -> Quirks:
    """Find a model's quirks by running a few tokens, and refuse it if that fails."""
    lookups: list[tuple[Tensor, Tensor]] = []

    def note(_layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        lookups.append((inputs[0], output.detach().requires_grad_()))
        return lookups[-1][1].clone()

    model = (module.get_base_model() if hasattr(module, "peft_config") else module).eval()
    ids, labels, padded_ids, mask = (torch.tensor(each, device=device) for each in (_IDS, _LABELS, _PADDED_IDS, _MASK))
    try:
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False):
            with model.get_input_embeddings().register_forward_hook(note), torch.enable_grad():
                outputs = model(input_ids=ids, attention_mask=mask[:1], labels=labels, use_cache=False)
            with torch.no_grad():
                whole, padded = model(input_ids=padded_ids, attention_mask=mask, use_cache=False).logits.float()
        sees_later_tokens = bool(lookups) and _sees_later_tokens(ids[0], outputs.logits[0], *lookups[0])
    except (ValueError, TypeError, AttributeError, LookupError, AssertionError) as error:  # it may want an image
        raise BadInput(
            f"model.name: {name} fails a trial on a few tokens of text ({first_line(error)}). "
            "Name a model that generates text."
        ) from None
    return Quirks(
        sees_later_tokens,
        has_unshifted_labels=outputs.loss is not None and bool(outputs.loss > 0),
        misreads_masks=distance(padded[:2], whole[:2]) > _ROUNDING,
    )


def _sees_later_tokens(ids: Tensor, logits: Tensor, looked_up: Tensor, embeddings: Tensor) -> bool:
    """Return whether the second position's logits depend on later tokens. A model may transpose or extend its input."""
    [gradient] = torch.autograd.grad(logits[1, ids[2]], embeddings)
    earlier, later = (gradient[torch.isin(looked_up, part)].float().norm() for part in ids.split(2))
    return bool(later > _SEEN * earlier)
