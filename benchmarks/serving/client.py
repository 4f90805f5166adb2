"""Runs `vllm bench serve` in this process, since the command takes longer to start than most rounds take to run."""

import asyncio
import functools
import json
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

from vllm.benchmarks import serve
from vllm.utils.argparse_utils import FlexibleArgumentParser

from .engine import Engine
from .model import MODEL
from .processes import SideError
from .results import Round
from .workloads import Workload

TIMEOUT_SECONDS = 180

serve.get_tokenizer = functools.cache(serve.get_tokenizer)


class Client:
    def __init__(self, folder: Path) -> None:
        self._dataset, self._log = folder / "prompts.jsonl", folder / "vllm-bench-serve.log"
        self._parser = FlexibleArgumentParser()
        serve.add_cli_args(self._parser)

    def run(self, engines: Sequence[Engine], workload: Workload, prompts: list[str]) -> list[Round | BaseException]:
        """Sends the same prompts to all these engines at once. Gives each engine's round, or why it failed."""
        self._dataset.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))

        async def run_all() -> list[Round | BaseException]:
            runs = [self._run_one(engine, workload, len(prompts)) for engine in engines]
            return await asyncio.gather(*runs, return_exceptions=True)

        with self._log.open("a") as log, redirect_stdout(log), redirect_stderr(log):
            return asyncio.run(run_all())

    async def _run_one(self, engine: Engine, workload: Workload, count: int) -> Round:
        flags = f"--model {MODEL} --base-url {engine.url} --seed 0 --temperature 0 --ignore-eos"
        flags += f" --num-prompts {count} --max-concurrency {workload.at_once} --output-len {workload.answer_tokens}"
        flags += " --dataset-name custom --skip-chat-template --disable-shuffle --save-detailed --disable-tqdm"
        # Its check that the engine is ready would send the first prompt, and so fill the caches.
        flags += " --ready-check-timeout-sec 0"
        extra_body = json.dumps(workload.extra_body(engine.side))
        arguments = [*flags.split(), "--dataset-path", str(self._dataset), "--extra-body", extra_body]
        try:
            result: dict[str, Any] = await asyncio.wait_for(
                serve.main_async(self._parser.parse_args(arguments)), TIMEOUT_SECONDS
            )
        except asyncio.TimeoutError:
            raise SideError(f"its answers took more than {TIMEOUT_SECONDS} s") from None
        if result["completed"] != count:
            reason = next(filter(None, result["errors"]), "no reason given").strip().splitlines()[-1]
            raise SideError(f"{count - result['completed']} of {count} requests failed: {reason}")
        return Round(result["ttfts"], result["generated_texts"], result["duration"])
