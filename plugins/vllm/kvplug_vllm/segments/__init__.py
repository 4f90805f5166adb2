"""Documents that are reused at any position of a prompt. docs/segments.md explains the method."""
