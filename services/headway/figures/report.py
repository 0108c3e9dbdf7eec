"""Prints figures, one a line."""

from collections.abc import Sequence
from statistics import median


def show(name: str, samples: Sequence[float], unit: str, digits: int = 1) -> None:
    """The median, and the range if there are several samples."""
    spread = f"({min(samples):.{digits}f} to {max(samples):.{digits}f}, n={len(samples)})"
    line = (
        f"{name:<52}{median(samples):>10.{digits}f} {unit:<10}{spread if len(samples) > 1 else ''}"
    )
    print(line.rstrip(), flush=True)


def ratios(ours: Sequence[float], theirs: Sequence[float]) -> list[float]:
    """Round by round."""
    return [one / other for one, other in zip(ours, theirs, strict=True)]
