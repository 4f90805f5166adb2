"""kvplug's adapter for vLLM. Select it with `"kv_connector": "KVPlugConnector"`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvplug_vllm.connector import KVPlugConnector
    from kvplug_vllm.steps import make_scheduler as Scheduler

__all__ = ["KVPlugConnector", "Scheduler", "register"]


def register() -> None:
    """Registers the connector. vLLM calls this in every process, even if kvplug is not used, so it imports little."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    if "KVPlugConnector" not in getattr(KVConnectorFactory, "_registry", ()):
        KVConnectorFactory.register_connector("KVPlugConnector", __name__, "KVPlugConnector")


def __getattr__(name: str) -> Any:
    if name == "KVPlugConnector":
        from kvplug_vllm.connector import KVPlugConnector

        return KVPlugConnector
    if name == "Scheduler":
        from kvplug_vllm.steps import make_scheduler

        return make_scheduler
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
