"""The one comparison of gradients."""

import math

import pytest
import torch

from moro_core.gradients import distance, sketch

SHAPES = [(300, 70), (5,), (), (0,)]


def sketch_of(gradients):
    weights = [torch.nn.Parameter(torch.zeros(each.shape)) for each in gradients]
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = gradient
    return sketch(weights)


def random_gradients(seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator) for shape in SHAPES]


def test_sketches_add_up_and_keep_distances_as_their_gradients_do():
    one, noise = random_gradients(0), random_gradients(1)
    noisy = sketch_of([a + b / 100 for a, b in zip(one, noise, strict=True)])
    assert distance(noisy, sketch_of(one) + sketch_of(noise) / 100) < 1e-6
    assert distance(noisy, sketch_of(one)) == pytest.approx(0.01, rel=0.2)


@pytest.mark.parametrize("position", [0, 7777, -1])
def test_any_one_value_counts(position):
    changed = random_gradients(0)
    changed[0].view(-1)[position] += 1
    assert distance(sketch_of(changed), sketch_of(random_gradients(0))) > 1e-3


def test_a_missing_gradient_is_zero_and_a_sparse_one_is_its_dense_form():
    dense = torch.eye(40)
    assert torch.equal(sketch_of([dense.to_sparse()]), sketch_of([dense]))
    assert torch.equal(sketch([torch.nn.Parameter(dense)]), sketch_of([dense * 0]))


def test_a_value_that_is_not_finite_is_infinitely_far_from_one_that_is():
    broken = torch.tensor(math.nan)
    assert distance(broken, torch.tensor(1.0)) == math.inf and math.isnan(distance(broken, broken))
