"""The short form of `make soak`."""

from tests.soak.soak import Soak


def test_a_run_that_meets_every_kind_of_fault_has_the_losses_of_a_calm_one(shop):
    with Soak(shop.folder, seed=0, count=9) as soak:
        soak.rage()
        soak.check()
        assert soak.struck.total() >= 5


def test_three_workers_that_also_meet_nans_and_spikes_account_for_every_sample(shop):
    with Soak(shop.folder, seed=0, count=8, form="everything") as soak:
        soak.rage()
        soak.check()
        assert soak.struck["nan"] and soak.struck["spike"] and soak.struck.total() >= 5
