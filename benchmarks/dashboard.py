"""What an open dashboard costs the peer that serves it, and how soon it shows a killed peer.

The serving peer and the victims have their own processes; the other members share this one. The page is open
in headless Chromium. Linux only: the cost is read from the kernel's count of each thread's processor time.
"""

import argparse
import contextlib
import multiprocessing
import secrets
import shutil
import statistics
import threading
import time
from multiprocessing.connection import Connection
from typing import Any
from urllib.request import urlopen

import torch
from playwright.sync_api import Page, sync_playwright
from torch import nn

import peer
from peer.dashboard import listener, server

STEP_TIME = 1.0
SCRAPE_EVERY = 15.0


def train(settings: dict[str, Any], going: threading.Event, joined: Any) -> None:
    """A small model at a slow pace, so that many peers fit on a few cores."""
    model = nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    swarm = peer.join(model, optimizer, local_steps=5, **settings)
    joined(swarm)
    while going.is_set():
        inputs = torch.randn(16, 8)
        loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        swarm.log(loss=loss, train_loss=loss, accuracy=1 / (1 + loss.detach()))
        time.sleep(STEP_TIME)
    swarm.leave()


def train_in_process(pipe: Connection, settings: dict[str, Any]) -> None:
    """Answers each message with the processor seconds that the dashboard's threads have used."""
    torch.set_num_threads(1)
    going, finished = threading.Event(), []
    going.set()
    answer = listener.Listener.process_request_thread

    def timed(*arguments: Any) -> None:
        answer(*arguments)
        finished.append(time.thread_time())  # the thread's whole life

    listener.Listener.process_request_thread = timed

    def joined(swarm: peer.Swarm) -> None:
        pipe.send(swarm.status())

    threading.Thread(target=train, args=(settings, going, joined), daemon=True).start()
    with contextlib.suppress(EOFError):
        while pipe.recv():
            (sampler,) = (thread for thread in threading.enumerate() if thread.name == server.THREAD)
            pipe.send(
                (time.clock_gettime(time.pthread_getcpuclockid(sampler.ident)) + sum(finished), len(finished))
            )


def wait_for_live(page: Page, count: int) -> None:
    page.locator("#tiles .tile b").first.get_by_text(str(count), exact=True).wait_for(timeout=120_000)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("--screenshot", help="Save a picture of the page at the end.")
    options = parser.parse_args()
    torch.set_num_threads(1)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["peer.lab.inside"])
    common = {"run": "watched", "listen": "127.0.0.1:0", "mdns": False, "secret": secrets.token_hex(32)}

    with contextlib.ExitStack() as stack:

        def start(**settings: Any) -> tuple[Any, Connection, dict[str, Any]]:
            ours, theirs = context.Pipe()
            process = context.Process(target=train_in_process, args=(theirs, common | settings))
            process.start()
            stack.callback(process.kill)
            stack.enter_context(ours)
            return process, ours, ours.recv()

        _, pipe, status = start(name="peer-0", http=0)
        common["peers"] = [status["address"]]
        going = threading.Event()
        going.set()
        for index in range(1, options.peers - 1):
            joined = threading.Event()
            arguments = (common | {"name": f"peer-{index}"}, going, lambda _, joined=joined: joined.set())
            thread = threading.Thread(target=train, args=arguments, daemon=True)
            thread.start()
            stack.callback(thread.join)
            joined.wait(60)
        stack.callback(going.clear)
        victim, *_ = start(name="victim-0")

        chromium = stack.enter_context(sync_playwright()).chromium
        page = chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.set_viewport_size({"width": 1360, "height": 900})
        page.goto(f"http://{status['http']}")
        wait_for_live(page, options.peers)

        pipe.send("how much?")
        (before, requests_before), began = pipe.recv(), time.monotonic()
        while (left := began + options.seconds - time.monotonic()) > 0:
            urlopen(f"http://{status['http']}/metrics").read()
            page.wait_for_timeout(1000 * min(left, SCRAPE_EVERY))
        pipe.send("how much?")
        (after, requests), seconds = pipe.recv(), time.monotonic() - began
        print(
            f"{options.peers} peers, {requests - requests_before} requests in {seconds:.0f} s: "
            f"the dashboard used {(after - before) / seconds:.2%} of a core",
            flush=True,
        )

        delays = []
        for index in range(options.kills):
            if index:
                victim, *_ = start(name=f"victim-{index}")  # another name has other neighbours
                wait_for_live(page, options.peers)
            time.sleep(1 + secrets.randbelow(1000) / 1000)  # at any phase of the sampling
            killed = time.monotonic()
            victim.kill()
            row = page.locator(f'tr[data-peer="victim-{index}"] .state.lost')
            while not row.count():
                assert time.monotonic() - killed < 30, f"no death in: {page.inner_text('#timeline')}"
                time.sleep(0.05)
            delays.append(time.monotonic() - killed)
        if delays:
            print(
                f"{len(delays)} killed peers showed as lost after {statistics.median(delays):.2f} s "
                f"at the median, {max(delays):.2f} s at most"
            )
        if options.screenshot:
            page.screenshot(path=options.screenshot, full_page=True)


if __name__ == "__main__":
    main()
