"""The figures of a preference run. An answer's reward is beta times its log-probability less that at the start."""

import math
from collections.abc import Iterable
from typing import TypedDict

import msgspec

_ROUNDING = 1e-3  # of a log-probability
_LARGEST_EXPONENT = 50.0


class Figures(TypedDict, total=False):
    """The fields that a `step` or a `validation` of a preference run has."""

    reward_accuracy: float
    reward_margin: float | None
    chosen_likelihood: float | None


class Rewards(msgspec.Struct, frozen=True, array_like=True):
    """Sums over some samples. For KTO, a good answer counts as chosen and a bad one as rejected."""

    samples: int = 0
    right: float = 0.0  # samples whose rewards agree with the data
    chosen: int = 0
    chosen_reward: float = 0.0
    chosen_log_ratio: float = 0.0
    chosen_tokens: int = 0
    rejected: int = 0
    rejected_reward: float = 0.0
    rejected_tokens: int = 0

    @classmethod
    def of_a_sample(
        cls, beta: float, chosen: float, rejected: float, chosen_tokens: int, rejected_tokens: int
    ) -> "Rewards":
        """Return the sums for one sample, given each answer's log-ratio and target tokens, or zeros if it has none."""
        # A tie counts half, so that an untrained model stands at chance.
        right = 0.5 if abs(chosen - rejected) < _ROUNDING else float(chosen > rejected)
        of_the_chosen = int(chosen_tokens > 0), beta * chosen, chosen, chosen_tokens
        return cls(1, right, *of_the_chosen, int(rejected_tokens > 0), beta * rejected, rejected_tokens)

    @property
    def target_tokens(self) -> int:
        return self.chosen_tokens + self.rejected_tokens

    def figures(self) -> Figures:
        if not self.samples:
            return Figures()
        margin = likelihood = None
        if self.chosen:
            likelihood = math.exp(min(self.chosen_log_ratio / self.chosen_tokens, _LARGEST_EXPONENT))
        if self.chosen and self.rejected:
            margin = self.chosen_reward / self.chosen - self.rejected_reward / self.rejected
        return Figures(reward_accuracy=self.right / self.samples, reward_margin=margin, chosen_likelihood=likelihood)


NO_REWARDS = Rewards()


def summed(rewards: Iterable[Rewards]) -> Rewards:
    return Rewards(*map(sum, zip(*map(msgspec.structs.astuple, rewards), strict=True)))
