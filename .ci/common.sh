# What .ci/run and .ci/release share: fresh environments in a folder that goes when they end.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# Most of an install is compiling modules that are never imported. Python compiles the others itself.
export PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_COMPILE=false

# Every process shares what any of them has compiled: the demo, the tests and the notebooks.
export JAX_COMPILATION_CACHE_DIR=$work/compiled JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0.05

if [[ -z ${JAXUPLIFT_DATA:-} && -d ../shared/data ]]; then
    JAXUPLIFT_DATA=$(cd ../shared/data && pwd)
    export JAXUPLIFT_DATA
fi

step() { echo "== $1 (at ${SECONDS}s)"; }

# Run a command in the named environment.
within() { PATH="$work/$1/bin:$PATH" bash -c "$2"; }

# The environment "dev" has every extra, so that it skips no test.
install_dev() {
    python3 -m venv "$work/dev"
    within dev 'python -m pip install -q ".[test,rivals,dev,docs,dask,spark]"'
    if ! command -v java >/dev/null; then # Spark needs it
        (($(id -u) == 0)) || local as_root=sudo
        ${as_root:-} apt-get update -qq
        ${as_root:-} apt-get install -qqy default-jre-headless
    fi
}

# Run a command in a new environment of the newest Python here, which gets the newest JAX.
on_newest_python() {
    local python newest
    newest=$(
        for python in $(compgen -c python3. | grep -E '^python3\.[0-9]+$') "$HOME"/.pyenv/versions/*/bin/python; do
            "$python" -c 'import sys; sys.version_info < (3, 12) or print(sys.version_info[1], sys.executable)' 2>/dev/null || true
        done | sort -n | tail -1 | cut -d' ' -f2-
    )
    if [[ -z $newest ]]; then
        echo "Skipped: no Python newer than 3.11 is installed."
        return
    fi
    "$newest" -m venv "$work/newest"
    within newest "$1"
}
