"""Whether a side's figures mean what they should: it gave the right answers, from the cache that was to be measured."""

from collections.abc import Iterator

from .model import TOKEN_BYTES
from .results import Round, SideResult
from .sides import SIDES, KVPlugSegments, Limit, Side
from .workloads import Documents, Workload

# Sums in another order differ by about 1e-5 in float32.
_LOGPROB_TOLERANCE = 1e-3


def compare_answers(workload: Workload, name: str, sides: dict[str, SideResult]) -> list[bool]:
    """For each timed request, whether its answer is that of the side with no connector."""
    baseline = sides[Side.name].rounds if Side.name in sides else []
    same: list[bool] = []
    for number, each in enumerate(sides[name].rounds):
        expected = each.baseline_answers
        if workload.repeats_its_prompts:
            number = 0
        if not expected and number < len(baseline):
            expected = baseline[number].answers
        if expected:
            same += [ours == theirs for ours, theirs in zip(each.answers, expected, strict=True)]
    return same


def problems(workload: Workload, name: str, sides: dict[str, SideResult]) -> Iterator[str]:
    result = sides[name]
    if result.failure:
        yield f"it failed: {result.failure}"
    if name != KVPlugSegments.name and (wrong := compare_answers(workload, name, sides).count(False)):
        yield f"{wrong} of its answers differ from those with no connector"
    cold = sides.get(Side.name, result).cold_answer or result.cold_answer
    if cold and (repeated := result.repeated_answer):
        gap = max(abs(a - b) for a, b in zip(cold.logprobs, repeated.logprobs, strict=True))
        if repeated.text != cold.text or gap > _LOGPROB_TOLERANCE:
            yield f"its log-probabilities after a hit are up to {gap:.2g} from those without a hit"
        if SIDES[name].has_connector and not result.repeated_tokens.loaded:
            yield "the request whose log-probabilities are compared loaded nothing"
    for number, each in enumerate(result.rounds, 1):
        if problem := _wrong_source(workload, SIDES[name], each):
            yield f"in round {number}, {problem}"


def _wrong_source(workload: Workload, side: type[Side], taken: Round) -> str | None:
    tokens, expected = taken.tokens, workload.min_loaded_tokens
    if side is KVPlugSegments:
        expected = Documents.MIN_TOKENS_LOADED_WITH_SEGMENTS
    if taken.failed_loads:
        return f"{taken.failed_loads} loads failed"
    if not expected and (tokens.own_cache or tokens.loaded):
        return "it reused tokens, though there should be none to reuse"
    if side is Limit:
        return f"its cache served {tokens.own_cache} tokens, not {expected}" if tokens.own_cache < expected else None
    if tokens.own_cache > workload.max_own_cache_tokens:
        return f"vLLM's own cache served {tokens.own_cache} tokens"
    if side.has_connector and tokens.loaded < expected:
        return f"it loaded {tokens.loaded} tokens, not {expected}"
    if side.has_connector and workload.uses_disk and taken.bytes_read_from_disk < 0.9 * expected * TOKEN_BYTES:
        return f"it read only {taken.bytes_read_from_disk / 1e6:.0f} MB from the disk"
    return None
