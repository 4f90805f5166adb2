"""A worker's own reads and writes of a `WorkerReadTier`, as with GPUDirect Storage."""

from kvplug.client.worker_io.path import with_worker_io

__all__ = ["with_worker_io"]
