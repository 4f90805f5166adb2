"""`kvplug warm`, through `vllm serve`."""

import json
import os
import re
import subprocess

from vllm_process import Served

import kvplug
from kvplug.testing import ServerProcess, wait_until

SALT, API_KEY = "a tenant's secret", "test-key"


def test_warmed_prompts_hit_under_their_salt_only(tmp_path):
    text = "The ladder is kept in the shed. " * 40
    lines = [{"prompt": list(range(100, 400))}, {"prompt": text}, {"messages": [{"role": "user", "content": text}]}]

    def warm(lines, *flags):
        command = ["kvplug", "warm", "-", "--url", engine._url, "--api-key-env", "KEY", "--json", *flags]
        prompts, variables = "\n".join(map(json.dumps, lines)), os.environ | {"KEY": API_KEY, "SALT": SALT}
        done = subprocess.run(command, input=prompts, env=variables, capture_output=True, text=True)
        assert done.stdout, done.stderr
        assert SALT not in done.stdout + done.stderr
        return done.returncode, json.loads(done.stdout)

    with ServerProcess({"tiers": [{"type": "cpu", "size": "256MiB"}]}) as server, kvplug.Cache(server.config) as cache:
        command = ["kvplug", "launch-args", "vllm", "--json", "--config", server.config_file]
        flags = [*json.loads(subprocess.check_output(command)), "--enable-prompt-tokens-details", "--api-key", API_KEY]
        with Served(tmp_path / "log", *flags) as engine:
            engine.http("/health")
            (first_line,) = (line for line in engine.log.read_text().splitlines() if " is on: pool 256 MiB" in line)
            assert re.search(r"pid=\d+.* INFO .*\d\d:\d\d:\d\d.* kvplug \d", first_line)
            code, cold = warm(lines, "--salt-env", "SALT")
            assert (code, cold["warmed"], cold["cached_tokens"] or 0) == (0, 3, 0)
            wait_until(lambda: cache.status().tiers[0].chunks == 3)
            engine.http("/reset_prefix_cache", {}, {"Authorization": f"Bearer {API_KEY}"})

            _, again = warm(lines, "--salt-env", "SALT", "--retain", "600")
            wait_until(lambda: (pool := cache.status().tiers[0]).retained_bytes == pool.used_bytes)
            assert (again["prompt_tokens"], again["cached_tokens"]) == (cold["prompt_tokens"], 3 * 256)
            assert not warm(lines[:1])[1]["cached_tokens"]

            code, refused = warm([{"prompt": [1] * 5000}, {"prompt": "a", "temperature": "x"}], "--salt-env", "SALT")
            assert (code, [failure["error"][:8] for failure in refused["failures"]]) == (1, ["HTTP 400"] * 2)
