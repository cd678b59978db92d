"""`peer run ARGUMENTS`, as one of several identical containers.

A replica's number gives it a name, a state folder, one of SHARDS shards and, with OWN_GPU, a GPU.
"""

import os
import re
import socket
import subprocess
import sys
from typing import NoReturn


def fail(message: str) -> NoReturn:
    print(f"replica: error: {message}", file=sys.stderr)
    sys.exit(2)


def whole_number(variable: str, least: int) -> int:
    text = os.environ.get(variable, "").strip()
    if not text.isdecimal() or int(text) < least:
        fail(f"{variable} should be a whole number from {least} up, not {text!r}")
    return int(text)


def compose_number() -> int:
    """Compose tells a container its number in one place only: the DNS name PROJECT-SERVICE-N.NETWORK."""
    address = socket.gethostbyname(socket.gethostname())
    # Only DNS, because /etc/hosts would answer first, with the container's id.
    answer = subprocess.run(["getent", "-s", "dns", "hosts", address], capture_output=True, text=True)
    for name in answer.stdout.split()[1:]:
        if match := re.match(r"[^.]+[-_]([1-9]\d{0,3})(\.|$)", name):
            return int(match[1])
    fail("this container is no numbered replica: set REPLICA_INDEX, or use `--entrypoint peer`")


def own_gpu(index: int) -> str:
    try:
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        gpus = subprocess.check_output(query, text=True).split()
    except (OSError, subprocess.CalledProcessError) as error:
        fail(f"OWN_GPU is set, but this container sees no GPU ({error})")
    if index >= len(gpus):
        print(f"replica: more peers than GPUs ({len(gpus)}), so this one shares", file=sys.stderr)
    return gpus[index % len(gpus)]


def main() -> None:
    shards = whole_number("SHARDS", least=1)
    index = whole_number("REPLICA_INDEX", least=0) if "REPLICA_INDEX" in os.environ else compose_number() - 1
    name = os.environ.setdefault("PEER_NAME", f"peer-{index + 1}")
    os.environ.setdefault("PEER_STATE_DIR", f"/state/{name}")
    flags = ["--shard", f"{index % shards}/{shards}"]
    if os.environ.get("OWN_GPU"):
        os.environ["CUDA_VISIBLE_DEVICES"] = own_gpu(index)
        flags += ["--device", "cuda"]  # rather fail than fall back to the CPU
    os.execvp("peer", ["peer", "run", *flags, *sys.argv[1:]])


if __name__ == "__main__":
    main()
