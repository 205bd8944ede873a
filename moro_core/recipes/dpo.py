"""Direct preference optimization (Rafailov et al., 2023), on pairs of a chosen and a rejected answer."""

from torch import Tensor
from torch.nn.functional import logsigmoid

from moro_core.recipes.preference import PreferenceTask


class DpoTask(PreferenceTask):
    """Raises the reward of each chosen answer above that of its rejected one."""

    def sample_losses(self, chosen: Tensor, rejected: Tensor, has_chosen: Tensor) -> Tensor:
        return -logsigmoid(self._beta * (chosen - rejected))
