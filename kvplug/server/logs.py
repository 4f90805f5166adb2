"""The form of a server's log: a line for each message, as text or as JSON."""

import json
import logging
from datetime import datetime

from kvplug.config import Config
from kvplug.core.text import printable


class ServerLog(logging.Formatter):
    """Formats the process's whole log. In JSON, a record's `fields` become keys of its entry."""

    def __init__(self, config: Config, name: str = "kvplug") -> None:
        """`name` is shown in place of "kvplug", so that a private server stands out in an engine's log."""
        super().__init__()
        self._name = name
        (handler := logging.StreamHandler()).setFormatter(self)
        logging.basicConfig(handlers=[handler], force=True)
        logging.captureWarnings(True)
        self.configure(config)

    def configure(self, config: Config) -> None:
        self._is_json = config.log_format == "json"
        (own := logging.getLogger("kvplug")).setLevel(config.log_level.upper())
        # Below the level of warnings, the tiers' libraries log every request, and some log its credentials.
        logging.getLogger().setLevel(max(own.level, logging.WARNING))

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created).astimezone().isoformat(timespec="milliseconds")
        name = self._name if record.name == "kvplug" else record.name
        trace = self.formatException(record.exc_info) if record.exc_info else ""
        if self._is_json:
            entry = {"time": time, "level": record.levelname.lower(), "logger": name, "message": record.getMessage()}
            return json.dumps(entry | getattr(record, "fields", {}) | ({"traceback": trace} if trace else {}))
        lines = [f"{time} {name}: {record.levelname}: {record.getMessage()}"]
        return "\n".join(map(printable, lines + [f"    {line}" for line in trace.splitlines()]))
