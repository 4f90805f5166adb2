"""Conversations whose KV exceeds vLLM's own cache, through `vllm serve`, with no connector and with kvplug."""

import json
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median, quantiles

from vllm_process import Served, prompt, transfer

ROOT = Path(__file__).parents[2]
CONVERSATIONS, TURNS, AT_ONCE = 10, 4, 2
QUESTION_TOKENS, ANSWER_TOKENS = 120, 12
OWN_CACHE = ["--max-model-len", "768", "--kv-cache-memory-bytes", str(1792 * 46080)]  # a third of what they take


def converse(engine):
    """Gives each request's turn and seconds to its first token, the answers, and the seconds in all."""
    waiting, firsts, answers = deque((number, 1, []) for number in range(CONVERSATIONS)), [], {}

    def client(_):
        while waiting:
            number, turn, tokens = waiting.popleft()
            tokens, began = tokens + prompt(QUESTION_TOKENS, seed=100 * number + turn), time.perf_counter()
            stream = engine.stream(tokens, ANSWER_TOKENS)
            first = next(stream)
            firsts.append((turn, time.perf_counter() - began))
            answers[number, turn] = [first, *stream]
            if turn < TURNS:
                waiting.append((number, turn + 1, tokens + answers[number, turn]))

    list(engine.stream(prompt(QUESTION_TOKENS), 2))
    began = time.perf_counter()
    with ThreadPoolExecutor(AT_ONCE) as threads:
        list(threads.map(client, range(AT_ONCE)))
    return firsts, answers, time.perf_counter() - began


def test_conversations(tmp_path):
    plugged = ["--kv-transfer-config", json.dumps(transfer({"chunk_tokens": 128}))]
    runs, answers = {}, []
    for name, flags in {"kvplug": plugged, "no connector": []}.items():
        with Served(tmp_path / name, *OWN_CACHE, *flags) as engine:
            runs[name], its_answers, seconds = converse(engine)
            loaded = engine.metric("kvplug_loaded_tokens")
        answers.append(its_answers)
        times = [first for _, first in runs[name]]
        p99 = quantiles(times, n=100, method="inclusive")[98]
        print(
            f"\n{name}: first token {median(times):.2f} s, p99 {p99:.2f} s; "
            f"{len(times) * ANSWER_TOKENS / seconds:.2f} tokens/s; {loaded:.0f} tokens loaded"
        )
    print(f"{sum(answers[0][key] == answers[1][key] for key in answers[0])} of {len(answers[0])} answers are the same")
    plot(runs, ROOT / "docs/serving.png")


def plot(runs, path):
    from matplotlib.figure import Figure

    axes = (figure := Figure(figsize=(6, 3.2), layout="constrained")).subplots()
    for shift, (name, firsts) in zip((-0.06, 0.06), runs.items(), strict=True):
        axes.scatter([turn + shift for turn, _ in firsts], [seconds for _, seconds in firsts], s=14, label=name)
    axes.set(xlabel="Turn of the conversation", ylabel="Seconds to the first token", xticks=range(1, TURNS + 1))
    axes.set_ylim(bottom=0)
    axes.legend()
    figure.savefig(path, dpi=110)
