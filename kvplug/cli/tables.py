"""The tables that `kvplug plugins`, `kvplug bench` and `kvplug demo` print."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvplug.cli.bench.report import Report
from kvplug.core.sizes import format_size
from kvplug.hookspecs import DemoAnswer


def print_plugins(plugins: Sequence[Mapping[str, Any]]) -> None:
    table, console = Table("Name", "Distribution", "Version", "Offers"), Console(markup=False, highlight=False)
    for plugin in plugins:
        offers = Text("BROKEN", "bold red") if plugin["error"] else ", ".join(plugin["offers"])
        table.add_row(plugin["name"], plugin["distribution"], plugin["version"], offers)
    console.print(table)
    for plugin in plugins:
        if plugin["error"]:
            console.print(f"{plugin['name']}: {plugin['error']}", soft_wrap=True)


def print_bench(report: Report) -> None:
    table = Table("Shape", "Fragment", "Tier", "Executor", "", "GB/s", "Of the limit", title=f"KV on {report.device}")
    if slowdowns := any(row.matmul_slowdown for row in report.rows):
        table.add_column("Matmul takes")
        table.add_column("GB/s beside it")
    for row in report.rows:
        limit = f"{row.gb_per_second / row.limit_gb_per_second:.2f}x {row.limit}" if row.limit_gb_per_second else ""
        cells = [row.shape, format_size(row.fragment_bytes), row.tier, row.executor, row.operation]
        cells += [f"{row.gb_per_second:.1f}", limit, f"{row.matmul_slowdown:.2f}x" if row.matmul_slowdown else ""]
        cells += [f"{row.gb_per_second_beside_matmul:.1f}" if row.gb_per_second_beside_matmul else ""]
        table.add_row(*cells[: 7 + 2 * slowdowns])
    console = Console(markup=False, highlight=False)
    console.width = max(console.width, 120)
    console.print(table, _steps(report), *report.notes, sep="\n")
    if report.pinning_gpu_bytes_per_gib is not None:
        console.print(f"Each GiB of a pinned pool takes {format_size(report.pinning_gpu_bytes_per_gib)} of GPU memory.")
    if report.kernel_below is not None:
        console.print(f"In the config, set copy.kernel_below = {report.kernel_below}")


def _steps(report: Report) -> Table:
    on_gpu = any(step.worst_launch_seconds for step in report.steps)
    table = Table("Step", "Seconds", "GB/s", *["Worst launch", "Launches stalled"] * on_gpu, title="Setting up a pool")
    for step in report.steps:
        launches = [f"{1000 * (step.worst_launch_seconds or 0):.1f} ms", f"{step.stalled_share or 0:.0%} of the time"]
        table.add_row(step.name, f"{step.seconds:.3f}", f"{step.gb_per_second:.1f}", *launches * on_gpu)
    return table


def print_demo(answers: Sequence[DemoAnswer]) -> None:
    tables: dict[str, Table] = {}
    for number, answer in enumerate(answers, 1):
        if answer.scene not in tables:
            tables[answer.scene] = _demo_table(answer.scene)
        differs = Text("no", "yellow") if answer.approximate_tokens else Text("NO", "bold red")
        tables[answer.scene].add_row(
            f"Q{number}",
            f"{answer.prompt_tokens:,}",
            f"{answer.reused_tokens:,}",
            f"{answer.seconds_without:.3f} s",
            f"{answer.seconds_with:.3f} s",
            f"{answer.seconds_without / answer.seconds_with:.1f}x",
            Text("yes", "green") if answer.agrees else differs,
        )
    for table in tables.values():
        Console().print("", table)


def _demo_table(scene: str) -> Table:
    title, caption = "Time to first token", "The first question finds the cache empty, and fills it."
    if scene == "segments":
        title += ", with documents in a new order"
        caption = "The text is cut into four documents. Their reuse is approximate, so an answer may differ."
    table = Table("", title=title, caption=caption)
    for heading in ("Prompt tokens", "Reused tokens", "Without kvplug", "With kvplug", "Sooner", "Same answer"):
        table.add_column(heading, justify="right")
    return table
