#!/usr/bin/env bash
# Installs the last commit as a user would, outside the checkout and with no pinned versions:
# first from a wheel, then from a git URL. Each install trains a shipped config.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH
export OFFLINE_REPLAY_CACHE=$work/cache
"${PYTHON:-python3}" -m venv venv
pip() { venv/bin/python -m pip --quiet --disable-pip-version-check "$@"; }

git clone --quiet "$checkout" clone
pip wheel --no-deps --wheel-dir wheels ./clone
rm -rf clone
for source in wheels/*.whl "git+file://$checkout"; do
  echo "Installing $source"
  pip install "$source"
  pip install --force-reinstall --no-deps opencv-python-headless
  venv/bin/offline-replay record data/Pong/1 --game=Pong --steps=500
  venv/bin/offline-replay train --base_dir=run --replay_dir=data --gin_files cql small \
    --gin_bindings Runner.num_iterations=1 Runner.training_steps=40 \
    Runner.evaluation_steps=50 Runner.max_steps_per_episode=50
  grep --quiet '"updates": 10' run/results.json
  pip uninstall --yes offline_replay
  rm -rf data run
done
echo "Both installs train."
