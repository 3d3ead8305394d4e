"""The headline run as int64 tensors, beside other loaders under a DataLoader. torch_peers.py says how to install them.

python -m benchmarks.torch_loaders
"""

import json
import sys
from typing import Any

from benchmarks import timing
from benchmarks.corpus import headline_config

WORKERS = (0, 2)


def _ours() -> timing.Measured:
    import jaxdata

    return timing.measure(jaxdata.torch.Loader(jaxdata.Pipeline.from_config(headline_config())))


def _peer(name: str, workers: int) -> timing.Measured:
    from torch.utils.data import DataLoader

    from benchmarks.torch_peers import PEERS, Packed

    context = "fork" if workers else None
    return timing.measure(
        DataLoader(Packed(PEERS[name]()), batch_size=None, num_workers=workers, multiprocessing_context=context)
    )


def rows() -> list[dict[str, Any]]:
    from benchmarks.torch_peers import PEERS

    peers = {}
    for name in PEERS:
        for workers in WORKERS:
            peers[label := f"{name}, {workers} workers"] = measured = timing.isolated(_peer, name, workers)
            print(f"{label}: {measured.rate / 1e6:.1f} M positions/s at a fill of {measured.fill:.1%}", file=sys.stderr)
    return [timing.row("torch Loader, headline", "positions/s", timing.isolated(_ours), peers)]


if __name__ == "__main__":
    print(json.dumps(rows(), indent=2))
