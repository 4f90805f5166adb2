"""Follows each request from its lookup to its store, in an engine that has a scheduler and workers.

docs/connector.md shows how to write an adapter with it.
"""

from kvplug.assembly import check_plugins
from kvplug.connector.logs import log_start, log_through
from kvplug.connector.messages import Finished, Job, Report, Step
from kvplug.connector.scheduler import Scheduler
from kvplug.connector.startup import Weights, inline_config, revision_of, warn_if_not_shared, warn_if_pool_is_small
from kvplug.connector.worker import Worker

__all__ = [
    "Finished",
    "Job",
    "Report",
    "Scheduler",
    "Step",
    "Weights",
    "Worker",
    "check_plugins",
    "inline_config",
    "log_start",
    "log_through",
    "revision_of",
    "warn_if_not_shared",
    "warn_if_pool_is_small",
]
