#!/bin/sh
# The Makefile's environments. Run it in the repository's root.
#
#   create [PYTHON]          Create .venv with PYTHON or the best Python on PATH, or validate the existing one.
#   require-wheels           Fail if .venv's Python is too new for the libraries of the `test` and `bench` extras.
#   install-tensorrt         Install the TensorRT that suits the driver, or print why not. It never fails.
#   build-engines BUNDLE...  Build the engines that `tallyrt export` could not, on a CUDA 12 driver.
set -eu

MINIMUM_VERSION=3.12
DEFAULT_VERSION=$(cat .python-version)  # the newest for which TensorRT, ONNX Runtime and Ray have wheels
FALLBACK_VERSIONS="3.13 3.12 3.15"
MINIMUM_COMPUTE_CAPABILITY=7.5
# torch requires cuda-bindings 13, which needs a CUDA 13 driver, so TensorRT for CUDA 12 has an environment without torch.
CUDA12_VENV=.venv/cuda12
CUDA12_STAMP=$CUDA12_VENV/.tensorrt
TENSORRT_LOG=.venv/tensorrt-install.log

exit_with_error() {
    echo "$1" >&2
    exit 1
}

get_python_version() {
    "$1" -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null
}

# Succeeds if the version $1 is lower than $2. Both are MAJOR.MINOR.
is_older() {
    [ $((${1%.*} * 100 + ${1#*.})) -lt $((${2%.*} * 100 + ${2#*.})) ]
}

create_venv() {
    python=${1-}
    if [ -n "$python" ]; then
        requested_version=$(get_python_version "$python") || exit_with_error "PYTHON=$python does not run"
        if is_older "$requested_version" $MINIMUM_VERSION; then
            exit_with_error "tallyrt needs Python $MINIMUM_VERSION or newer, and PYTHON=$python is $requested_version"
        fi
    fi
    if [ -e .venv ]; then
        remedy="remove .venv and run make again"
        version=$(get_python_version .venv/bin/python) && [ -x .venv/bin/pip ] ||
            exit_with_error ".venv has no working Python and pip: $remedy"
        if is_older "$version" $MINIMUM_VERSION; then
            exit_with_error "tallyrt needs Python $MINIMUM_VERSION or newer, and .venv has $version: $remedy"
        fi
        [ "$version" = "${requested_version-$version}" ] ||
            exit_with_error "PYTHON=$python is $requested_version, and .venv has $version: $remedy"
        return
    fi
    [ -n "$python" ] || python=$(scripts/find_python.sh "$DEFAULT_VERSION" $FALLBACK_VERSIONS) ||
        exit_with_error "tallyrt needs Python $MINIMUM_VERSION or newer, and PATH has none: install $DEFAULT_VERSION, or pass PYTHON=..."
    echo "$python -m venv .venv"
    "$python" -m venv .venv || { rm -rf .venv; exit 1; }
}

# If .venv's Python is newer than DEFAULT_VERSION, prints the requirement and the remedy. Otherwise it fails.
describe_newer_python() {
    version=$(get_python_version .venv/bin/python)
    is_older "$DEFAULT_VERSION" "$version" &&
        echo "Python $DEFAULT_VERSION, and .venv has $version (install $DEFAULT_VERSION and remove .venv)"
}

require_wheels() {
    if requirement=$(describe_newer_python); then
        exit_with_error "this target uses ONNX Runtime, which needs $requirement"
    fi
}

skip_tensorrt() {
    rm -f $CUDA12_STAMP
    echo "$1: building the CPU bundles only" >&2
    exit 0
}

# Sets CUDA to 12 or 13 from the driver, or skips TensorRT.
detect_cuda_version() {
    case $(uname -r) in *tegra*) skip_tensorrt "a Jetson uses JetPack's TensorRT (see docs/jetson.md)" ;; esac
    command -v nvidia-smi >/dev/null || skip_tensorrt "TensorRT needs an NVIDIA driver, and nvidia-smi is not on PATH"
    report=$(nvidia-smi 2>&1) || skip_tensorrt "the NVIDIA driver does not answer (run nvidia-smi for the cause)"
    CUDA=$(echo "$report" | sed -n 's/.*CUDA[ A-Z]* Version: *\([0-9][0-9]*\)\..*/\1/p' | head -n 1)
    [ "${CUDA:-0}" -ge 12 ] ||
        skip_tensorrt "TensorRT needs a driver for CUDA 12 or later, and nvidia-smi reports ${CUDA:+CUDA }${CUDA:-no CUDA version}"
    capability=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader | grep -Ex '[0-9]+\.[0-9]+' | sort -n | tail -n 1)
    if [ -n "$capability" ] && is_older "$capability" $MINIMUM_COMPUTE_CAPABILITY; then
        skip_tensorrt "TensorRT needs compute capability $MINIMUM_COMPUTE_CAPABILITY (Turing) or later, and this GPU has $capability"
    fi
    [ "$CUDA" = 12 ] || CUDA=13  # a later driver runs CUDA 13 programs
}

install_tensorrt() {
    if requirement=$(describe_newer_python); then
        skip_tensorrt "TensorRT needs $requirement"
    fi
    [ -n "${CUDA+set}" ] || detect_cuda_version
    case $CUDA-$(uname -m) in
        12-aarch64) skip_tensorrt "TensorRT on ARM needs a driver for CUDA 13 (580 or later)" ;;
        12-*) venv=$CUDA12_VENV extras=tensorrt-cu12 ;;
        13-*) venv=.venv extras=export,tensorrt-cu13; rm -f $CUDA12_STAMP ;;  # resolved together with torch's CUDA libraries
        *) skip_tensorrt "CUDA='$CUDA' selects no TensorRT (12 or 13 does)" ;;
    esac
    stamp=$venv/.tensorrt
    [ -e $stamp ] && [ -z "$(find pyproject.toml constraints.txt -newer $stamp)" ] && return
    echo "installing TensorRT for CUDA $CUDA in $venv: it downloads several gigabytes from NVIDIA, partly with no progress bar"
    {
        { [ -x $venv/bin/pip ] || .venv/bin/python -m venv $venv; } &&
            $venv/bin/pip install --constraint constraints.txt --editable ".[$extras]"
    } 2>$TENSORRT_LOG || skip_tensorrt "TensorRT could not be installed (see $TENSORRT_LOG; the next make export retries)"
    touch $stamp
}

build_engines() {
    [ -e $CUDA12_STAMP ] || return 0
    for bundle; do
        [ ! -d "$bundle" ] || $CUDA12_VENV/bin/tallyrt doctor --model "$bundle" || return 0  # it has printed the cause
    done
    echo "TensorRT for CUDA 12 is in $CUDA12_VENV: count on the GPU with $CUDA12_VENV/bin/tallyrt"
}

subcommand=$1
shift
case $subcommand in
    create) create_venv "$@" ;;
    require-wheels) require_wheels ;;
    install-tensorrt) install_tensorrt ;;
    build-engines) build_engines "$@" ;;
    *) exit_with_error "unknown subcommand '$subcommand'" ;;
esac
