"""kvplug beside its rivals in real vLLM. `make bench-serving` runs it."""
