"""The store's promises over random histories of commands."""

import pytest
import store_histories as histories

pytestmark = pytest.mark.slow


def test_no_history_breaks_a_promise():
    histories.try_histories(45, seed=0)


@pytest.mark.thorough
@pytest.mark.parametrize("fault", histories.FAULTS)
def test_a_planted_fault_is_found(fault):
    with pytest.raises(AssertionError):
        histories.try_histories(500, seed=0, fault=fault)


@pytest.mark.thorough
def test_no_history_on_the_real_worker_breaks_one():
    histories.try_histories(5, seed=0, real=True)
