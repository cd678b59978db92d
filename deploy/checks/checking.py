"""What the two checks share: commands, waiting and the verdict."""

import contextlib
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

ROOT = Path(__file__).resolve().parents[2]
ACCURACY = 0.95
PATIENCE = 300.0

T = TypeVar("T")
_began = time.monotonic()


class CheckError(Exception):
    pass


def run(*command: str | Path, timeout: float = PATIENCE, **options: Any) -> str:
    """The command's stdout, unless `options` send that elsewhere."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "cwd": ROOT, **options}
    try:
        done = subprocess.run(command, text=True, stdin=subprocess.DEVNULL, timeout=timeout, **options)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise CheckError(str(error)) from None
    if done.returncode:
        said = f"{done.stdout or ''}{done.stderr or ''}"[-3000:]
        raise CheckError(f"`{' '.join(map(str, command))}` exited with {done.returncode}:\n{said}")
    return done.stdout or ""


def require(condition: object, failure: str) -> None:
    if not condition:
        raise CheckError(failure)


def wait_for(what: str, attempt: Callable[[], T | None], patience: float = PATIENCE) -> T:
    """The first true result of `attempt`, which may fail meanwhile."""
    deadline = time.monotonic() + patience
    while True:
        try:
            if result := attempt():
                return result
            why = ""
        except (CheckError, OSError) as error:
            why = f": {error}"
        require(time.monotonic() < deadline, f"waited {patience:.0f} s for {what}{why}")
        time.sleep(2)


def training(status: dict[str, Any], names: set[str]) -> dict[str, Any] | None:
    """The members of a `peer status` by name, if they are just `names` and all have taken a step."""
    members = {member["name"]: member for member in status["members"]}
    under_way = all(member["role"] == "training" and member["own_steps"] for member in members.values())
    return members if under_way and len(status["members"]) == len(names) and set(members) == names else None


def lowest_accuracy(members: dict[str, Any]) -> float:
    return min(float(member["metrics"].get("accuracy") or 0) for member in members.values())


def passed(fact: str) -> None:
    print(f"{time.monotonic() - _began:5.0f} s  ok  {fact}", flush=True)


def conclude(check: Callable[[contextlib.ExitStack], None]) -> None:
    """Run `check`, and undo what it put on the stack however it ends."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        with contextlib.ExitStack() as cleanup:
            check(cleanup)
    except CheckError as error:
        sys.exit(f"FAILED: {error}")
    print("all passed")
