"""Checks that the GPUs of this host can exchange rows by NCCL, with a process for each."""

import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from headway.common.errors import HeadwayError, first_line
from headway.common.network.addresses import LOOPBACK
from headway.engine.exchange.channels import PeerChannels, PeerOutbox
from headway.engine.hardware import runtime
from headway.engine.settings import Compute
from headway.v1.exchange_pb2 import PeerMessage

LIMIT_SECONDS = 120
POLL_SECONDS = 0.05
EPOCH = 1


def check(devices: Sequence[str]) -> str:
    """What went wrong, or nothing. A device is a GPU's number, or "cpu", which tries Gloo."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        ranks = []
        for rank, device in enumerate(devices):
            command = [sys.executable, "-m", __name__, folder, str(rank), str(len(devices)), device]
            ranks.append(stack.enter_context(subprocess.Popen(command)))
            stack.callback(ranks[-1].kill)
        deadline = time.monotonic() + LIMIT_SECONDS
        while (statuses := [process.poll() for process in ranks]) != [0] * len(ranks):
            if failed := [device for device, bad in zip(devices, statuses, strict=True) if bad]:
                return f"the collective exchange failed on device {failed[0]}"
            if time.monotonic() > deadline:
                return f"the collective exchange did not end within {LIMIT_SECONDS} s"
            time.sleep(POLL_SECONDS)
    return ""


def exchange(folder: Path, rank: int, ranks: int, gpu: int | None) -> None:
    """Each rank sends each other rank one row, which names them both."""
    runtime.start_paddle(Compute(exchange="collective"), 1, gpu)
    import paddle

    from headway.engine.exchange.communicator import for_device

    peers = [peer for peer in range(ranks) if peer != rank]
    outboxes = {peer: PeerOutbox() for peer in peers}
    channels = PeerChannels(EPOCH, outboxes)
    threading.Thread(target=_relay, args=(folder, rank, outboxes, channels), daemon=True).start()
    communicator = for_device(rank, [f"{LOOPBACK}:1"] * ranks)
    communicator.begin(channels)
    sent = paddle.to_tensor([[rank, peer] for peer in peers], "float32")
    arrived = communicator.all_to_all(sent, 1 - np.eye(ranks, dtype=np.int64)).numpy().tolist()
    communicator.end()
    if arrived != [[peer, rank] for peer in peers]:
        raise HeadwayError("other rows arrived than were sent")


def _relay(
    folder: Path, rank: int, outboxes: dict[int, PeerOutbox], channels: PeerChannels
) -> None:
    """Files carry rank 0's one message to each peer, in place of the workers' gRPC links."""
    if rank == 0:
        for peer, outbox in outboxes.items():
            (folder / "next").write_bytes((outbox.get() or PeerMessage()).SerializeToString())
            (folder / "next").rename(folder / str(peer))
        return
    while not (folder / str(rank)).exists():
        time.sleep(POLL_SECONDS)
    channels.deliver(0, PeerMessage.FromString((folder / str(rank)).read_bytes()))


def main(folder: str, rank: str, ranks: str, device: str) -> None:
    try:
        exchange(Path(folder), int(rank), int(ranks), None if device == "cpu" else int(device))
    except Exception as error:
        print(f"device {device}: {first_line(error)}", file=sys.stderr, flush=True)
        os._exit(1)
    time.sleep(1)  # A peer may still be reading what this rank has sent.
    os._exit(0)  # Paddle's threads would keep the process alive.


if __name__ == "__main__":
    main(*sys.argv[1:])
