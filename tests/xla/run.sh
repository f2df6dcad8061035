#!/usr/bin/env bash
# Runs the tests of --device xla on XLA's CPU back end. Needs micromamba; arguments go to pytest.
# torch_xla 2.9 wants torch 2.9, so it has an environment of its own, made on first use.
set -euo pipefail
cd "$(dirname "$0")/../.."
env=${XLA_ENV:-$PWD/build/xla}
stamp=$(cat "tests/xla/run.sh" pyproject.toml constraints.txt | cksum)

if [ "$(cat "$env/.made" 2>/dev/null)" != "$stamp" ]; then
    if [ ! -x "$env/bin/python" ]; then
        # PyPI's build of torch would bring gigabytes of CUDA along.
        micromamba create --yes --quiet --prefix "$env" --override-channels --channel conda-forge \
            python=3.12 'pytorch=2.9.1=cpu_generic*' pip
    fi
    grep -v '^torch==' constraints.txt >"$env/constraints.txt"
    "$env/bin/python" -m pip install --quiet --root-user-action ignore \
        --constraint "$env/constraints.txt" --editable ".[train]" torch_xla==2.9.0 \
        pytest pytest-timeout hypothesis
    echo "$stamp" >"$env/.made"
fi

export LD_LIBRARY_PATH="$env/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
exec "$env/bin/python" -m pytest tests/xla --quiet "$@"
