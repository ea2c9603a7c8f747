"""NumPy's statistics of float32, as a peer: see `compare/src/peer.rs`.

The arguments begin with the work: `sum AXIS ROW_LEN`, `squares`, `var`, `top-k` or `cumsum`.
"""

import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

K = 100


def settings(work: list[str], x: NDArray[np.float32]) -> dict[str, Callable[[], Any]]:
    """The ways to do the work. Results as large as the input go to an array that exists."""
    if work[0] == "sum":
        axis, row_len = int(work[1]), int(work[2])
        rows = x[: x.size - x.size % row_len].reshape(-1, row_len)
        out = rows.sum(axis)
        return {"sum": lambda: rows.sum(axis, out=out)}
    sums = np.empty_like(x)

    def top() -> Any:
        best = np.argpartition(x, -K)[-K:]
        return best[np.argsort(-x[best])]

    all_settings: dict[str, dict[str, Callable[[], Any]]] = {
        "squares": {"dot": lambda: x.dot(x), "einsum": lambda: np.einsum("i,i", x, x)},
        "var": {"var": x.var},
        "top-k": {"argpartition": top},
        "cumsum": {"cumsum": lambda: x.cumsum(out=sums)},
    }
    return all_settings[work[0]]


def main() -> None:
    count = 3 if sys.argv[1] == "sum" else 1
    work, (_, size_bytes, iterations, *chosen) = sys.argv[1 : 1 + count], sys.argv[1 + count :]
    x = np.random.default_rng(0).standard_normal(int(size_bytes) // 4, np.float32)
    for name, run in settings(work, x).items():
        if chosen and name not in chosen:
            continue
        run()
        times_us = []
        for _ in range(int(iterations)):
            start = time.perf_counter()
            run()
            times_us.append((time.perf_counter() - start) * 1e6)
        print(name, *times_us)


if __name__ == "__main__":
    main()
