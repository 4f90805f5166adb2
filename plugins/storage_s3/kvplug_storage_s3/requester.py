"""Makes the requests of one call to the tier, so that a failed request loses only its own answer."""

import logging
import random
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import kvplug
from kvplug_storage_s3.errors import STORE_ERRORS, explain, http_status, is_worth_retrying
from kvplug_storage_s3.options import RETRY_SECONDS
from kvplug_storage_s3.parallel import in_parallel

T = TypeVar("T")

log = logging.getLogger("kvplug")

# Four retries, since one lost answer ends a hit, and a long prompt needs thousands.
_PAUSES_SECONDS = (0.04, 0.08, 0.16, 0.32)
_SPARE_FAILURES = 8
_LOG_SECONDS = 60


class Requester:
    def __init__(self, bucket: str, width: int) -> None:
        self._bucket, self._width = bucket, width
        self._lock = threading.Lock()
        self._failed_requests, self._next_log_at = 0, 0.0

    def map(self, request: Callable[..., T], *arguments: Sequence[Any]) -> list[T | None]:
        """Gives None for each request that failed or was not made. Raises if none was answered."""
        errors: list[kvplug.KVPlugError] = []
        errors_at_last_answer: int | None = None
        threads_without_reply: set[int] = set()

        def attempt(*its_arguments: Any) -> T | None:
            nonlocal errors_at_last_answer
            try:
                answer = _with_retries(request, *its_arguments)
            except STORE_ERRORS as error:
                errors.append(explain(error, self._bucket))
                if http_status(error) is None:
                    threads_without_reply.add(threading.get_ident())
                return None
            errors_at_last_answer = len(errors)
            return answer

        def should_stop() -> bool:
            # A store that is down should cost only one round of requests. A busy store may refuse one round and answer
            # the next.
            errors_in_a_row = len(errors) - (errors_at_last_answer or 0)
            return threading.get_ident() in threads_without_reply or errors_in_a_row > self._width + _SPARE_FAILURES

        answers = in_parallel(self._width, attempt, *arguments, should_stop=should_stop)
        if errors and errors_at_last_answer is None:
            raise errors.pop()
        if errors:
            self._log(errors)
        return answers

    def _log(self, errors: list[kvplug.KVPlugError]) -> None:
        """Logs failed requests. The service sees them only as misses, so nothing else would report them."""
        with self._lock:
            self._failed_requests += len(errors)
            if time.monotonic() >= self._next_log_at:
                self._next_log_at = time.monotonic() + _LOG_SECONDS
                log.warning("some requests of the s3 tier fail (%d so far): %s", self._failed_requests, errors[0])


def _with_retries(request: Callable[..., T], *arguments: Any) -> T:
    """Retries a request. obstore's own retries are not used, since they also continue when the port is closed."""
    deadline = time.monotonic() + RETRY_SECONDS
    for pause in _PAUSES_SECONDS:
        try:
            return request(*arguments)
        except STORE_ERRORS as error:
            if not is_worth_retrying(error) or time.monotonic() > deadline:
                raise
        time.sleep(pause * random.uniform(0.5, 1.5))  # so that requests refused together do not return together
    return request(*arguments)
