"""Two senders and two receivers under kills, pauses and cancels: `python -m tests.soak --help`."""

import argparse
import contextlib
import json
import random
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures import TimeoutError as NoAnswer

from pdtransfer import PDError, TransferSpec
from tests.kit import CHUNK, TCP_ONLY, is_clean, until
from tests.namespaces import two_hosts
from tests.processes import Died, Remote

DEADLINES = {"pd_allocation_timeout_sec": 2, "pd_lease_sec": 1.5, "pd_progress_timeout_sec": 3}
# A connection to a killed peer's port is closed once it has been idle for so long. The product's
# two minutes would outlast the soak, which could then not tell such a connection from a leak.
IDLE_S = 10
LONGEST_FAULT_S = 3
# A send and then a load may each wait out a fault and a deadline, on a busy machine.
REQUEST_DEADLINE_S = 25
MOST_GROWTH_BYTES, MOST_NEW_DESCRIPTORS = 24 << 20, 16
IN_FLIGHT = 8


class Soak:
    def __init__(self, seed, hosts):
        self.seed, self.hosts = seed, hosts
        self.outcomes, self.faults, self.slowest_s = Counter(), Counter(), 0.0
        self.senders = [self._start("sender", 6, 0) for _ in range(2)]
        self.receivers = [self._start("receiver", 24, 1) for _ in range(2)]
        self.everyone = [*self.senders, *self.receivers]

    def _start(self, role, pages, side):
        quiet = {"LOG_LEVEL": "ERROR", "NIXL_LOG_LEVEL": "FATAL", "UCX_LOG_LEVEL": "fatal"}
        quiet["IDLE_S"] = str(IDLE_S)
        if not self.hosts:
            return Remote(role, pages, environment=quiet, **DEADLINES)
        namespace, device, address = self.hosts[side]
        environment = quiet | TCP_ONLY | {"UCX_NET_DEVICES": device}
        settings = DEADLINES | {"pd_peer_host": address, "pd_secret": "the secret of the soak"}
        return Remote(role, pages, environment=environment, namespace=namespace, **settings)

    def request(self, number):
        rng, began = random.Random(f"{self.seed} {number}"), time.monotonic()
        try:
            outcome = self._play(rng, f"r{number}", number)
        except PDError as error:
            outcome = error.code
        except Died:
            outcome = "its process was killed"
        except NoAnswer:
            outcome = "HUNG"
        self.slowest_s = max(self.slowest_s, time.monotonic() - began)
        return outcome

    def _play(self, rng, req_id, number):
        sender, receiver = rng.choice(self.senders), rng.choice(self.receivers)
        flow = rng.choice(("staged", "streamed", "held"))
        own = rng.randrange(1, (6 if flow == "staged" else 26) * CHUNK)
        parts = [(rng.randrange(4), rng.randrange(4) * CHUNK), (10 + number, own)]
        total = parts[0][1] + own
        address = receiver.host, receiver.init_port, receiver.alloc_port
        spec = TransferSpec(req_id, *address, flow=flow, total_tokens=total)
        sent = sender.begin("send", spec, parts, rng.randint(1, 3))
        sources = [sender.begin("listen").result(REQUEST_DEADLINE_S)] if flow == "held" else []
        loaded = None if flow == "staged" else receiver.begin("load", parts, req_id, sources)
        if rng.random() < 0.04:
            who, command = rng.choice(((sender, "cancel"), (receiver, "release")))
            who.begin(command, req_id)
        if sent.exception(REQUEST_DEADLINE_S) and loaded and rng.random() < 0.9:
            receiver.begin("release", req_id)  # as the proxy would
        if loaded is None:
            loaded = receiver.begin("load", parts)  # even after a failure, as LMCache's proxy does
        count, right = loaded.result(REQUEST_DEADLINE_S)
        return "WRONG BYTES" if not right else "loaded" if count == total else "partly loaded"

    def strike(self, rng):
        # The first of each role is never killed, so that its memory shows any leak.
        kind = rng.choice(["kill", "pause", *["partition"] * bool(self.hosts)])
        self.faults[kind] += 1
        if kind == "kill":
            victim = rng.choice((self.senders[1], self.receivers[1]))
            victim.kill()
            victim.start()
        elif kind == "pause":
            victim = rng.choice(self.everyone)
            victim.pause()
            time.sleep(rng.random() * LONGEST_FAULT_S)
            victim.resume()
        else:
            for host in self.hosts:
                host.shape("pfifo", "limit", "0")
            time.sleep(rng.random() * LONGEST_FAULT_S)
            for host in self.hosts:
                host.shape()

    def run(self, numbers, every):
        """Play these requests, with a fault for about `every` of them."""
        rng, due = random.Random(f"{self.seed} {numbers}"), threading.Semaphore(0)
        count = len(numbers) // every if every else 0

        def play(number):
            if every and number % every == every // 2:
                due.release()
            return self.request(number)

        with ThreadPoolExecutor(IN_FLIGHT) as pool:
            outcomes = pool.map(play, numbers)
            for _ in range(count):
                assert due.acquire(timeout=every * REQUEST_DEADLINE_S)
                self.strike(rng)
            seen = Counter(outcomes)
        self.outcomes += seen
        until(lambda: is_clean(*self.everyone), "every page being back")
        return seen

    def usage(self):
        return [remote("usage") for remote in (self.senders[0], self.receivers[0])]


def soak(requests, every, seed=0, hosts=()):
    """Returns a report, whose "problems" is empty if all went well."""
    run = Soak(seed, hosts)
    try:
        run.run(range(-requests // 10, 0), 0)
        before = run.usage()
        run.outcomes.clear()
        run.run(range(requests), every)
        healed = run.run(range(requests, requests + 40), 0)
        growth = [(b[0] - a[0], b[1] - a[1]) for a, b in zip(before, run.usage(), strict=True)]
        stats = [remote.stats() for remote in run.everyone]
    finally:
        for remote in run.everyone:
            remote.kill()
    problems = {
        "a wrong byte was loaded": run.outcomes["WRONG BYTES"],
        "a page was overwritten, and only its checksum noticed": run.outcomes["checksum"],
        "a request passed its deadline": run.outcomes["HUNG"],
        "pages left quarantine unconfirmed": sum(s.expired_quarantine_pages for s in stats),
        "requests failed after the faults had stopped": healed["loaded"] < 30,
        "memory grew": any(size > MOST_GROWTH_BYTES for size, _ in growth),
        "descriptors leaked": any(count > MOST_NEW_DESCRIPTORS for _, count in growth),
    }
    return {
        "outcomes": dict(run.outcomes),
        "faults": dict(run.faults),
        "slowest_request_s": round(run.slowest_s, 2),
        "growth_in_bytes_and_descriptors": growth,
        "problems": [problem for problem, seen in problems.items() if seen],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--every", type=int, default=250, help="requests between two faults")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--namespaces", action="store_true", help="two hosts and partitions (root)")
    options = parser.parse_args()
    with two_hosts() if options.namespaces else contextlib.nullcontext(()) as hosts:
        report = soak(options.requests, options.every, options.seed, hosts)
    print(json.dumps(report, indent=2))
    sys.exit(bool(report["problems"]))


if __name__ == "__main__":
    main()
