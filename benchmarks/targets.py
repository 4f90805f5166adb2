"""Prints each figure beside its target, and remembers the misses so that a benchmark can exit with an error."""

RESULTS: list[tuple[str, bool]] = []  # each check's printed line, and whether its target was met


def check(name: str, figure: float, *, at_least: float | None = None, at_most: float | None = None) -> bool:
    """Print the figure and its target, and return whether the target is met. A figure of NaN meets none."""
    if at_least is None and at_most is None:
        raise ValueError(f"{name} has no target: give at_least or at_most")
    met = (at_least is None or figure >= at_least) and (at_most is None or figure <= at_most)
    bounds = {"at least": at_least, "at most": at_most}
    target = " and ".join(f"{words} {bound:.4g}" for words, bound in bounds.items() if bound is not None)
    line = f"{'met   ' if met else 'MISSED'} {name}: {figure:.4g} (target: {target})"
    RESULTS.append((line, met))
    print(line, flush=True)
    return met


def exit_status() -> int:
    """1 if any target was missed, otherwise 0."""
    return int(not all(met for _, met in RESULTS))
