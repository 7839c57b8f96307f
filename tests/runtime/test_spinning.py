"""Threads that spin never sleep, so the kernel's count of sleeps tells which way they wait."""

import itertools
import os
import resource
import threading
import time

import pytest
import torch

from nnunet_ext.runtime import spinning
from nnunet_ext.runtime.workers import usable_cores
from tests.workspace import wait_for

pytestmark = pytest.mark.skipif(usable_cores() < 2 or not spinning._can_tell(), reason="This needs Linux and two cores")
OPERATIONS = 50


@pytest.fixture(autouse=True)
def _two_threads(monkeypatch):
    for name in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT"):
        if name in os.environ:
            pytest.skip(f"{name} is set")
    monkeypatch.setattr(spinning, "_WATCHING_SECONDS", 0.01)
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def sleeps_between_operations():
    numbers = torch.zeros(2**17)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
    for _ in range(OPERATIONS):
        numbers.add_(1)
        pause_ends = time.perf_counter() + 2e-4
        while time.perf_counter() < pause_ends:
            pass
    return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before


def test_threads_sleep_while_they_wait_for_cores_and_spin_again_afterwards(monkeypatch):
    waited = itertools.count()
    monkeypatch.setattr(spinning, "_seconds_waited", lambda: {"thread": next(waited)})
    with spinning.sharing_cores():
        wait_for(lambda: sleeps_between_operations() > 0.8 * OPERATIONS)
    wait_for(lambda: sleeps_between_operations() < 0.2 * OPERATIONS)


def test_the_kernel_tells_how_long_each_thread_waited():
    assert spinning._seconds_waited()[str(threading.get_native_id())] > 0


def test_a_users_own_policy_is_left_alone(monkeypatch):
    monkeypatch.setenv("OMP_WAIT_POLICY", "active")
    with spinning.sharing_cores():
        assert "sharing cores" not in {thread.name for thread in threading.enumerate()}
