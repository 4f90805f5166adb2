#!/usr/bin/env bash
# The oldest supported SGLang. It needs the same packages as the newest, so it shares that one's environment and models,
# and env.sh puts it first on Python's path.
set -euo pipefail
HERE=$(dirname "$(realpath "$0")")
. "$HERE/../common.sh"

VERSION=0.5.23
"$HERE/../sglang/setup.sh"
engines=${KVPLUG_ENGINES:-${XDG_CACHE_HOME:-$HOME/.cache}/kvplug-engines}
mkdir -p "$engines/sglang/models" "$engines/sglang-$VERSION"
ln -sf ../sglang/{models,tools,venv} "$engines/sglang-$VERSION/"
engine_begin "sglang-$VERSION" "$VERSION-1"

say "installing SGLang $VERSION"
engine_install --no-deps --target packages "sglang==$VERSION"
engine_end
