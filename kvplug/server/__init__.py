"""The wire protocol, and the `kvplug serve` process. It imports no torch and never initialises CUDA."""
