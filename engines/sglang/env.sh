# shellcheck shell=bash
# Sourced by ../within.
# Without SGLANG_HOST_IP, SGLang aims a socket at a public address to learn its own.
export SGLANG_HOST_IP=127.0.0.1 HOST_IP=127.0.0.1
# With torch.compile left on, a first request can take over a minute.
export SGLANG_USE_CPU_ENGINE=1 TORCHDYNAMO_DISABLE=1
export SGLANG_CACHE_DIR=$KVPLUG_ENGINES/$KVPLUG_TEST_ENGINE/cache/sglang
export TORCH_EXTENSIONS_DIR=$KVPLUG_ENGINES/$KVPLUG_TEST_ENGINE/cache/torch_extensions
# Turns on shim/hicache_cpu_shim.py.
export HICACHE_CPU_SHIM=1
