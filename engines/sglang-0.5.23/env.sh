# shellcheck shell=bash
# Sourced by ../within, after ../sglang/env.sh.
export PYTHONPATH=$KVPLUG_ENGINES/$KVPLUG_TEST_ENGINE/packages${PYTHONPATH:+:$PYTHONPATH}
