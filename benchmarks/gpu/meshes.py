"""Each mesh on several NCCL ranks that share one card, against one process. It shows correctness, and not speed.

NCCL refuses two ranks on one device of one host, so each rank is given a host id of its own.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

RECIPE = [
    *(
        "base",
        "data.train={source: stdlib}",
        "data.val_fraction=0.005",
        "data.mask_documents=true",
        "model.dropout=0.1",
    ),
    *("model.seq_len=128", "model.positions=rope", "model.n_kv_heads=2", "precision.dtype=fp32", "train.steps=8"),
    *("train.global_batch=8", "train.micro_batch=2", "schedule.warmup_steps=2", "optimizer.lr=3e-3"),
]
CASES = {
    "FSDP, then TP": [(2, "mesh.reshard=true"), (2, "mesh.tp=2")],
    "CP, then PP": [(2, "mesh.cp=2"), (2, "mesh.pp=2")],
    "HSDP, then ring CP with TP": [(4, "mesh.dp_replicate=2"), (4, "mesh={cp: 2, cp_rotate: ring, tp: 2}")],
    "Interleaved PP with FSDP, then one process": [(4, "mesh={pp: 2, pp_schedule: interleaved}"), (1, "mesh.pp=1")],
}
"""The ranks and the mesh of the launch that stops halfway, and of the one that resumes."""
SECONDS = 150


def train(folder, device, ranks, *overrides):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = {
        "WORLD_SIZE": ranks,
        "LOCAL_WORLD_SIZE": 1,
        "LOCAL_RANK": 0,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
    }
    shared |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": 1, "OMP_NUM_THREADS": 1}
    command = [sys.executable, "-m", "turnout", "train", *RECIPE, f"device={device}", f"run_dir={folder}", *overrides]

    def run(rank):
        own = {key: str(value) for key, value in (shared | {"RANK": rank, "NCCL_HOSTID": f"host-{rank}"}).items()}
        done = subprocess.run(command, env=os.environ | own, capture_output=True, text=True, timeout=SECONDS)
        if done.returncode:
            raise RuntimeError(f"rank {rank} of {' '.join(overrides)}: {done.stderr[-3000:]}")

    with ThreadPoolExecutor(ranks) as pool:
        list(pool.map(run, range(ranks)))


def curve(device, launches):
    with tempfile.TemporaryDirectory() as folder:
        for number, (ranks, mesh) in enumerate(launches, 1):
            train(folder, device, ranks, mesh, f"train.stop_at={8 * number // len(launches)}")
        lines = list(map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines()))
    return [line[key] for line in lines for key in ("loss", "grad_norm", "val_loss") if key in line]


def table(device):
    yield ["Mesh", "Result", "Largest relative difference in loss, gradient norm or validation loss"]
    with ThreadPoolExecutor(len(CASES) + 1) as pool:
        alone = pool.submit(curve, device, [(1, "mesh.pp=1")])
        curves = {name: pool.submit(curve, device, launches) for name, launches in CASES.items()}
    for name, found in curves.items():
        if error := found.exception():
            print(error, flush=True)
            yield [name, "FAILED", type(error).__name__]
        else:
            gap = max(abs(a / b - 1) for a, b in zip(found.result(), alone.result(), strict=True))
            yield [name, "passed" if gap < 1e-4 else "FAILED", f"{gap:.1e}"]
