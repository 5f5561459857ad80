"""A gradient pass and a whole fit on an NVIDIA GPU: ``python -m benchmarks.gpu``.

It needs PyTorch, a ``cuda`` extra of fastgd, and a card with 80 GB; ``--scale`` shrinks the data.
"""

import argparse
import statistics
import time

import cupy
import numpy as np
import torch

from fastgd import GDRegressor
from fastgd.data.gpu.device import DeviceTable
from fastgd.kernels.losses import SQUARED


def table(m, d, dtype):
    """Correlated, offset columns on scales from 0.1 to 100, made on the card."""
    torch.manual_seed(0)
    like = {"device": "cuda", "dtype": dtype}
    X = torch.randn(m, d, **like).add_(torch.randn(m, 1, **like), alpha=0.7)
    y = 3 + X @ torch.randn(d, **like) + torch.randn(m, **like)
    return X.add_(10 * torch.rand(d, **like) - 5).mul_(10 ** (3 * torch.rand(d, **like) - 1)), y


def timed(calls, rounds=5):
    """Median seconds and the last result of each call, interleaved, after a warm-up."""
    times, results = {name: [] for name in calls}, {}
    for _ in range(rounds + 1):
        for name, call in calls.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            results[name] = call()
            torch.cuda.synchronize()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(some[1:]) for name, some in times.items()}, results


def one_pass(m, d, dtype):
    """Print the fused kernel beside a copy, which measures the bandwidth, and two products."""
    X, y = table(m, d, dtype)
    w, spare, source = torch.rand_like(X[0]), torch.empty_like(X), DeviceTable.read(X, y)
    cX, cy, cw = map(cupy.from_dlpack, (X, y, w))
    seconds, _ = timed(
        {
            "copy": lambda: spare.copy_(X),
            "fastgd": lambda: source.gradient(np.zeros(d), np.ones((1, d + 1)), [SQUARED]),
            "torch": lambda: (X @ w - y) @ X,
            "cupy": lambda: (cX @ cw - cy) @ cX,
        }
    )
    bandwidth, ours = 2 * X.nbytes / seconds["copy"], seconds["fastgd"]
    print(
        f"pass {m:,} x {d} {dtype}: {ours * 1e3:.2f} ms, "
        f"{(X.nbytes + y.nbytes) / ours / bandwidth:.0%} of {bandwidth / 1e12:.2f} TB/s, "
        f"{min(seconds['torch'], seconds['cupy']) / ours:.2f}x two products"
    )


def normal_equations(X, y):
    """Coefficients and intercept, with no centred copy and no checks."""
    mean, level, m = X.mean(0), y.mean(), len(y)
    w = torch.linalg.solve(X.T @ X - m * torch.outer(mean, mean), y @ X - m * level * mean)
    return w, level - mean @ w


def lstsq(X, y):
    """Coefficients and intercept, by QR of a centred copy."""
    mean, level = X.mean(0), y.mean()
    w = torch.linalg.lstsq(X - mean, (y - level)[:, None]).solution[:, 0]
    return w, level - mean @ w


def whole_fit(m, d, dtype):
    """Print each solver's time and its loss's excess over the lowest."""
    X, y = table(m, d, dtype)

    def ours():
        model = GDRegressor().fit(X, y)
        return torch.tensor(model.coef_, device="cuda"), model.intercept_

    calls = {"fastgd": ours, "normal equations": lambda: normal_equations(X, y)}
    if dtype == torch.float32:
        calls["normal equations in float64"] = lambda: normal_equations(X.double(), y.double())
    try:
        lstsq(X, y)
        calls["lstsq"] = lambda: lstsq(X, y)
    except (torch.linalg.LinAlgError, torch.OutOfMemoryError):
        print("    lstsq fails at this size")
    torch.cuda.empty_cache()  # a failed lstsq leaves PyTorch holding the whole card
    seconds, fits = timed(calls, rounds=3)
    X = X.double()
    losses = {name: float(((X @ w.double() + b - y) ** 2).mean()) for name, (w, b) in fits.items()}
    best = min(losses.values())
    found = (
        f"{name} {seconds[name] * 1e3:.1f} ms ({losses[name] / best - 1:.0e})" for name in calls
    )
    print(f"fit {m:,} x {d} {dtype}:", ", ".join(found))
    if d == 100 and dtype == torch.float64:
        host = GDRegressor().fit(X.cpu().numpy(), y.cpu().numpy())
        loss = float(
            ((X @ torch.tensor(host.coef_, device="cuda") + host.intercept_ - y) ** 2).mean()
        )
        print(f"    the CPU's loss differs by {abs(loss / losses['fastgd'] - 1):.0e}")


def main():
    """Run every shape."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the row counts")
    scale = parser.parse_args().scale
    print(torch.cuda.get_device_name(), "| torch", torch.__version__, "| cupy", cupy.__version__)
    for measure in one_pass, whole_fit:
        for d in 10, 100, 1000:
            for dtype in torch.float64, torch.float32:
                measure(int(scale * 2e9 / d), d, dtype)
                torch.cuda.empty_cache()
                cupy.get_default_memory_pool().free_all_blocks()


if __name__ == "__main__":
    main()
