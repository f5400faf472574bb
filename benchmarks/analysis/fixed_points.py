"""Times the fixed-point search from 1,000 starts on 256-unit tanh RNNs, on one thread.

python -m benchmarks.analysis.fixed_points
"""

import time

import torch

import tropism as tp

UNITS, STARTS, LIMIT = 256, 1000, 30.0  # the limit is in seconds


def planted() -> tuple[torch.Tensor, torch.Tensor]:
    """Three groups of units, each bistable as a whole: exactly 27 fixed points, 8 of them stable."""
    patterns = torch.eye(3)[torch.arange(UNITS) % 3] * torch.randn(UNITS, 1).sign()
    weights = 2 * patterns @ (patterns / patterns.square().sum(0)).T
    return weights, (2 * torch.rand(STARTS, 3) - 1) @ patterns.T + 0.3 * torch.randn(STARTS, UNITS)


def chaotic() -> tuple[torch.Tensor, torch.Tensor]:
    """Random weights of gain 1.5. Hardly any search converges or merges with another, which is the slow case."""
    return 1.5 * torch.randn(UNITS, UNITS) / UNITS**0.5, 0.5 * torch.randn(STARTS, UNITS)


def main() -> int:
    torch.set_num_threads(1)
    slowest = 0.0
    for network in planted, chaotic:
        torch.manual_seed(0)
        weights, starts = network()
        began = time.process_time()
        found = tp.analysis.fixed_points(lambda h, weights=weights: torch.tanh(h @ weights.T), starts)
        seconds = time.process_time() - began
        slowest = max(slowest, seconds)
        print(f"{network.__name__}: {found} in {seconds:.1f} s of CPU")
    return int(slowest > LIMIT)


if __name__ == "__main__":
    raise SystemExit(main())
