#!/usr/bin/env bash
# NVIDIA Dynamo's standalone KV indexer, which plugins/vllm/tests/engine/test_real_router.py feeds with events.
set -euo pipefail
. "$(dirname "$(realpath "$0")")/common.sh"

VERSION=1.6.1
engine_begin dynamo "$VERSION"
engine_install "ai-dynamo-runtime==$VERSION"
engine_end
