#!/usr/bin/env bash
exec "$(dirname "$0")/../vllm/setup.sh" 0.34.0
