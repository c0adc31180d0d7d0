"""A pytest plugin that takes luck out of the tests: what is given no seed gets one from here.

Examples from the manual, and stock agents, run as users write them, which is often unseeded.
"""

import os
import random
import sys
from types import SimpleNamespace

import numpy as np
import pytest


def seed_everything(name):
    entropy = random.Random(f"{name} {os.environ.get('TEST_SEED', '0')}")
    random.seed(entropy.getrandbits(32))
    np.random.seed(entropy.getrandbits(32))
    np.random.bit_generator.randbits = entropy.getrandbits  # for default_rng() and Gymnasium
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(entropy.getrandbits(32))
    if agents := sys.modules.get("dopamine.jax.agents.dqn.dqn_agent"):
        agents.time = SimpleNamespace(time=entropy.random)  # Their default seed is the clock.


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef):
    seed_everything(fixturedef.argname)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item):
    seed_everything(item.nodeid)
