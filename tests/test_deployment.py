"""The unit, the manifests and the Dockerfile, as far as they can be checked without systemd, Kubernetes and Docker."""

import json
import os
import re
import subprocess
import sys
import tempfile
import urllib.request
from fnmatch import fnmatch
from pathlib import Path

import kubernetes_validate
import pytest
import stores
import yaml

import kvplug

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ROOT = Path(__file__).parents[1]
DOCKERFILE, UNIT = (ROOT / "Dockerfile").read_text(), (ROOT / "deploy/kvplug.service").read_text()


def example(language):
    (code,) = re.findall(f"(?s)```{language}\n(.*?)```", (ROOT / "docs/deployment.md").read_text())
    return code


MANIFESTS = [*yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text()), yaml.safe_load(example("yaml"))]
CONFIG_MAP, PRIORITY, DAEMON_SET, DEPLOYMENT = MANIFESTS
SERVER_POD, ENGINE_POD = (owner["spec"]["template"]["spec"] for owner in (DAEMON_SET, DEPLOYMENT))
(SERVER,), (ENGINE,) = SERVER_POD["containers"], ENGINE_POD["containers"]
SETTINGS = tomllib.loads(CONFIG_MAP["data"]["kvplug.toml"])


def validate(manifest):
    kubernetes_validate.validate(manifest, kubernetes_validate.latest_version(), strict=True)


@pytest.mark.parametrize("manifest", MANIFESTS, ids=lambda manifest: manifest["kind"])
def test_the_manifests_fit_the_schemas_of_kubernetes(manifest):
    validate(manifest)


def test_the_schemas_catch_a_misspelt_field():
    with pytest.raises(kubernetes_validate.ValidationError, match="toleratons"):
        validate(json.loads(json.dumps(DAEMON_SET).replace("tolerations", "toleratons")))


def test_the_server_lands_beside_the_engines_and_leaves_them_room():
    pool, disk = SETTINGS["tiers"]
    requests, limits = SERVER["resources"]["requests"], SERVER["resources"]["limits"]
    assert SERVER_POD["tolerations"] == ENGINE_POD["tolerations"]
    assert "nvidia.com/gpu.present" in str(SERVER_POD["affinity"]["nodeAffinity"])
    assert (SERVER_POD["priorityClassName"], PRIORITY["preemptionPolicy"]) == (PRIORITY["metadata"]["name"], "Never")
    assert (requests["memory"], "cpu" in requests) == (limits["memory"], True)
    assert kvplug.Size.parse(limits["memory"]) > kvplug.Size.parse(pool["size"])
    assert kvplug.Size.parse(disk["min_free"]) > 0.15 * kvplug.Size.parse("1TiB")


def test_an_engine_reaches_the_servers_socket_and_config():
    def mounted(pod, path):
        (name,) = [mount["name"] for mount in pod["containers"][0]["volumeMounts"] if mount["mountPath"] == path]
        return next(volume for volume in pod["volumes"] if volume["name"] == name)

    inline = json.loads(ENGINE["args"][0])["kv_connector_extra_config"]
    config_file = inline.pop("config")
    assert {"name": "KVPLUG_CONFIG", "value": config_file} in SERVER["env"]
    for file in config_file, SETTINGS["server"].removeprefix("ipc://"):
        assert mounted(ENGINE_POD, os.path.dirname(file)) == mounted(SERVER_POD, os.path.dirname(file))
    # Without capabilities, the server can give its socket only to its own group.
    assert SERVER_POD["securityContext"]["runAsGroup"] == SETTINGS["server_group"]
    assert ENGINE_POD["securityContext"]["supplementalGroups"] == [SETTINGS["server_group"]]
    config = kvplug.load_config(SETTINGS | inline)
    assert (config.require_server, config.fingerprint) == (False, "content")


@pytest.mark.parametrize("system", ["systemd", "kubernetes"])
def test_the_commands_and_configs(system):
    if system == "systemd":
        config = example("toml")
        serve, check = (line.split()[1:] for line in re.findall("(?m)^ExecStart.*?=(.*)", UNIT))
    else:
        config, serve, check = CONFIG_MAP["data"]["kvplug.toml"], SERVER["command"][1:], ["status", "--wait", "60"]
    with tempfile.TemporaryDirectory() as folder:
        port = stores.free_port()
        local = {"/run/": f"{folder}/run/", "/var/cache/": f"{folder}/", "8GiB": "8MiB", "200GiB": "1MiB"}
        local['"0.0.0.0"'] = f'"127.0.0.1"\nport = {port}'
        config = re.sub("|".join(map(re.escape, local)), lambda found: local[found[0]], config)
        Path(folder, "kvplug.toml").write_text(re.sub("server_group = .*", f"server_group = {os.getgid()}", config))
        command = [sys.executable, "-m", "kvplug.cli"]
        environment = os.environ | {"KVPLUG_CONFIG": f"{folder}/kvplug.toml"}
        with subprocess.Popen(command + serve, env=environment) as server:
            try:
                assert "disk" in subprocess.check_output(command + check, env=environment, text=True)
                if system == "systemd":
                    (reload,) = re.findall("(?m)^ExecReload=/bin/(.*)", UNIT)
                    subprocess.run(reload, shell=True, env={"MAINPID": str(server.pid)}, check=True)
                else:
                    for probe in "startupProbe", "livenessProbe":
                        urllib.request.urlopen(f"http://127.0.0.1:{port}{SERVER[probe]['httpGet']['path']}").close()
            finally:
                server.terminate()
        assert server.returncode == 0


def test_the_dockerfile_gets_what_the_build_needs():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    copied = {source for line in re.findall("(?m)^COPY (?!--)(.*)", DOCKERFILE) for source in line.split()[:-1]}
    allowed = re.findall("(?m)^!(.*)", (ROOT / ".dockerignore").read_text())
    arguments = dict(re.findall('(?m)^ARG (.*)="?([^"\n]*)', DOCKERFILE))
    tiers = arguments["TIERS"].split()

    needed = [
        "pyproject.toml",
        "CMakeLists.txt",
        project["project"]["readme"],
        *(f"plugins/storage_{t}" for t in tiers),
    ]
    needed += project["tool"]["scikit-build"]["wheel"]["packages"]
    needed += re.findall(r"(\w+)/\w+\.(?:cpp|cu)\b", (ROOT / "CMakeLists.txt").read_text())
    for path in needed:
        assert (ROOT / path).exists()
        assert path.split("/")[0] in copied
        assert any(fnmatch(path, pattern) for pattern in allowed), path
    assert {tier["type"] for tier in SETTINGS["tiers"]} <= {"cpu", *tiers}
    assert f"Programming Language :: Python :: {arguments['PYTHON_VERSION']}" in project["project"]["classifiers"]
    entry_point, command = map(json.loads, re.findall("(?m)^(?:ENTRYPOINT|CMD) (.*)", DOCKERFILE))
    assert (entry_point + command, entry_point) == (SERVER["command"], [*project["project"]["scripts"]])
