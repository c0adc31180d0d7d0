"""The package and what it depends on. Tool settings are in pyproject.toml."""

import runpy
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
EXTRAS = {
    "torch": ["torch>=2.1"],
    # From 0.5.4 it can store frames without JPEG. That release needs Python 3.11.
    "minari": ["minari[hdf5,create]>=0.5.4; python_version >= '3.11'"],
    "rlds": ["tensorflow-datasets>=4.9", "importlib-resources"],  # TFDS needs it, undeclared
    "dask": ["dask[distributed]>=2024.1"],
    "minatar": ["minatar>=1.0.15"],
    # jax2onnx needs Python 3.11. Its plugins follow JAX's internals, so later ones must be tried.
    "onnx": [
        "jax>=0.10; python_version >= '3.11'",
        "jax2onnx>=0.13,<0.14; python_version >= '3.11'",
        "onnx>=1.20; python_version >= '3.11'",
        "onnx-ir>=1; python_version >= '3.11'",
        "onnxruntime>=1.24; python_version >= '3.11'",
    ],
    "video": ["imageio-ffmpeg>=0.5"],
}
EXTRAS["dev"] = [
    *(requirement for extra in EXTRAS.values() for requirement in extra),
    "chex; python_version >= '3.11'",  # Dopamine's mixture-of-experts agents import it.
    "hypothesis",
    "imageio>=2.31",
    "import-linter",
    "markdown-it-py",
    "mypy",
    "pytest>=8.4",
    "pytest-xdist",
    "rliable>=1.2",
    "ruff",
    "types-tqdm",
]
# Not among the tools for development, since it is gigabytes. CUDA 13 is the pinned PyTorch's too.
EXTRAS["cuda"] = [
    "jax[cuda13]>=0.7.2; sys_platform == 'linux' and python_version >= '3.11'",
    "jax[cuda12]; sys_platform == 'linux' and python_version < '3.11'",
]
# For drivers and GPUs that are too old for CUDA 13, and for TensorFlow, which is built for 12.
EXTRAS["cuda12"] = [
    "jax[cuda12]; sys_platform == 'linux'",
    "tensorflow[and-cuda]; sys_platform == 'linux'",
]

setup(
    name="offline_replay",
    version=runpy.run_path(str(HERE / "offline_replay/__init__.py"))["__version__"],
    license="Apache-2.0",
    description="Exact, small and fast offline RL on Dopamine replay logs",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.10",
    packages=[*find_packages(include=["offline_replay*"]), "offline_replay.configs"],
    package_dir={"offline_replay.configs": "configs"},
    package_data={
        "offline_replay": ["py.typed", "*.pyi", "**/*.json"],
        "offline_replay.configs": ["**/*.gin"],
    },
    install_requires=[
        "aiohttp",  # fsspec reads http(s) through it
        "ale-py>=0.10.1",
        "cffi>=1.16",  # for the zstd functions that the compiled loop calls
        "cloudpickle>=3",
        "dopamine-rl>=4.0.9,!=4.1.0,<4.2",  # 4.1.0 lacks the buffer that ours derives from
        "filelock>=3.12",
        "flax",
        "fsspec>=2023.10",
        "gin-config>=0.5",
        "google-crc32c>=1.7",  # earlier ones lack a compiled wheel for Python 3.13
        "gymnasium>=1.0",
        "jax>=0.5.1",
        "llvmlite",  # Numba chooses its release
        "matplotlib>=3.7",
        "ml-dtypes>=0.4",
        "msgpack>=1.0",
        "numba>=0.61",
        "numpy>=1.26",
        "optax",
        "pandas>=2.0",
        "pillow>=10.1",
        "pip",  # It gets the DQN Replay Dataset's ROMs.
        "platformdirs>=3",
        "protobuf>=4.25",  # earlier ones crash on RL Unplugged's records
        "psutil>=5.9",
        "python-snappy>=0.7.3",
        "scipy>=1.11",
        "tensorboard",  # for our logs; Dopamine needs it too, and does not say so
        "tensorflow>=2.18",
        "tqdm>=4.64",
        "zlib-ng>=0.5,<2",
        "zstandard>=0.22",
    ],
    extras_require=EXTRAS,
    entry_points={"console_scripts": ["offline-replay = offline_replay.cli.main:main"]},
    classifiers=[f"Programming Language :: Python :: 3.{minor}" for minor in range(10, 14)],
)
