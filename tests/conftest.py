import functools
import gc
import os
import shutil
import sys
from importlib.metadata import version

import gin
import pytest
from hypothesis import HealthCheck, settings

import tests.startup.sitecustomize  # noqa: F401
from offline_replay.envs import rom_cache
from tests.training.small_runs import ROOT, recorded

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# Many tests and their child processes compile the same few networks.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(ROOT / "build/jax"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
# They run each for a few steps, so compiling quickly matters more than quick code. The test of
# training without TensorFlow, `make demo` and `make check-install` keep XLA's own settings.
QUICK_COMPILER = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
if version("jaxlib").startswith("0.10."):  # XLA aborts on a flag that its release lacks.
    QUICK_COMPILER += " --xla_cpu_use_fusion_emitters=false"
    QUICK_COMPILER += " --xla_cpu_parallel_codegen_split_count=1"
os.environ.setdefault("XLA_FLAGS", QUICK_COMPILER)
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads spin, and no core is free.
PATHS = [str(ROOT / "tests/startup"), str(ROOT), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, PATHS))


def pytest_collection_finish():
    if mlir := sys.modules.get("jax._src.interpreters.mlir"):
        # JAX would load MLIR's dialects into a new context for each of thousands of programs.
        mlir.make_ir_context = functools.cache(mlir.make_ir_context)
    gc.freeze()  # What was imported stays, so no later collection need visit it.


@pytest.fixture(scope="module", autouse=True)
def _collect_what_a_file_left():
    yield
    gc.collect()
    gc.freeze()  # JAX's caches grow to millions of objects.


@pytest.fixture(scope="module", autouse=True)
def _keep_out_of_the_checkout():
    before = set(ROOT.glob("[!.]*"))
    yield
    added = set(ROOT.glob("[!.]*")) - before - {ROOT / "build"}
    assert not added, "A test wrote into the checkout. It should change to its tmp_path first."


@pytest.fixture(scope="session", autouse=True)
def _keep_out_of_the_users_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OFFLINE_REPLAY_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture
def cache_dir(tmp_path_factory, monkeypatch):
    """An empty cache for one test."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("OFFLINE_REPLAY_CACHE", str(folder))
    return folder


@pytest.fixture(scope="session")
def old_roms():
    """A folder of the dataset's ROMs, which pip gets once for each checkout."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OFFLINE_REPLAY_CACHE", str(ROOT / "build/roms"))
        if rom_cache.missing_dataset_roms():
            rom_cache.download_dataset_roms()
        return rom_cache.dataset_folder()


@pytest.fixture
def cached_roms(old_roms):
    """Puts them in the test's cache, so that it downloads nothing."""
    shutil.copytree(old_roms, rom_cache.dataset_folder(), dirs_exist_ok=True)
    return old_roms


@pytest.fixture(autouse=True)
def _leave_gin_clean():
    gin.clear_config()
    yield
    gin.clear_config()


@pytest.fixture
def breakout(tmp_path_factory):
    return recorded(tmp_path_factory.getbasetemp(), "Breakout")


@pytest.fixture
def cartpole(tmp_path_factory):
    return recorded(tmp_path_factory.getbasetemp(), "CartPole-v1")
