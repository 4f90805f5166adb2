"""`kvplug doctor`."""

import typer

from kvplug.cli.connecting import AddressText
from kvplug.cli.options import AsJson, ConfigFile, print_json
from kvplug.core.text import printable


def doctor(config: ConfigFile = None, address: AddressText = None, as_json: AsJson = False) -> None:
    """Check the config, plugins, engines, extension, GPU, memory, socket and tiers. Exits with 1 if any fails.

    Without an address it checks each server that this user runs.
    """
    from kvplug.cli.doctor.checks import examine

    findings = []
    for finding in examine(config, address):
        findings.append(finding)
        if not as_json:
            colour = {"ok": "green", "warning": "yellow", "failed": "red"}[finding.state]
            text = "\n        ".join(map(printable, f"{finding.check}: {finding.detail}".split("\n")))
            typer.echo(f"{typer.style(finding.state.ljust(7), colour)} {text}")
            if finding.remedy:
                typer.echo(f"        {finding.remedy}")
    ok = all(finding.state != "failed" for finding in findings)
    if as_json:
        print_json({"ok": ok, "checks": findings})
    raise typer.Exit(0 if ok else 1)
