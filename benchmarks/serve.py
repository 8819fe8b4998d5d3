"""Benchmarks `tallyrt serve` in a subprocess: the overhead of HTTP, a soak test with eight clients, an overload,
and the latency of small requests during the most expensive ones.

python benchmarks/serve.py bundles/geco [overhead] [soak] [overload] [fairness] [--seconds N]
"""

from __future__ import annotations

import argparse
import io
import json
import math
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import median

import httpx2 as httpx
import numpy as np
import psutil
from PIL import Image

import tallyrt
from tallyrt.backends.system_info import describe_machine
from tallyrt.core.boxes import get_box_sizes
from tallyrt.core.bundle import Bundle
from tallyrt.core.protocols import get_protocol
from tallyrt.core.settings import GauNetSettings
from tallyrt.core.tiling import Size, compute_scaled_size, measure_density_tiles
from tallyrt.samples import COINS, render_crowd_scene

CLIENT_COUNT = 8
MAX_LATENCY_RATIO = 3


@dataclass(frozen=True)
class CountRequest:
    """A JPEG to count, with its exemplars if the model takes any."""

    label: str
    content: bytes
    boxes: list[list[float]] | None


@dataclass(frozen=True)
class RunningServer:
    """A server process, its bundle, and a client of it."""

    bundle: Bundle
    client: httpx.Client
    process: psutil.Process

    def create_request(self, width: int, seed: int = 0) -> CountRequest:
        """Return the coins or a crowd as a JPEG, with noise that gives it a photograph's file size."""
        boxes, size = None, (width, width * 303 // 384)
        if self.bundle.supports_exemplars:
            pixels = np.asarray(Image.open(COINS.path).convert("RGB").resize(size))
            boxes = (np.array(COINS.exemplars) * width / 384).tolist()
        else:
            pixels = render_crowd_scene(size, width // 3)
        noisy = pixels + np.random.default_rng(seed).integers(-8, 9, pixels.shape, np.int16)
        Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(buffer := io.BytesIO(), "JPEG", quality=92)
        return CountRequest(f"{size[0]} x {size[1]}, {buffer.tell() / 1e6:.2f} MB", buffer.getvalue(), boxes)

    def create_largest_request(self, patch_width: int) -> CountRequest:
        """Return the largest 4:3 mosaic of `create_request(patch_width)` that the server's limits admit."""
        limits, patch = self.client.get("/model").json(), self.create_request(patch_width)
        width = math.isqrt(int(limits["max_megapixels"] * 1e6 * 4 / 3))
        while self._count_tile_pixels(size := (width, width * 3 // 4), patch) > limits["max_tile_megapixels"] * 1e6:
            width -= 1
        pixels = np.asarray(Image.open(io.BytesIO(patch.content)))
        mosaic = np.pad(pixels, ((0, size[1] - len(pixels)), (0, width - patch_width), (0, 0)), "wrap")
        Image.fromarray(mosaic).save(buffer := io.BytesIO(), "JPEG", quality=92)
        label = f"{size[0]} x {size[1]}, {self._count_tile_pixels(size, patch) / 1e6:.0f} megapixels of tiles"
        return CountRequest(label, buffer.getvalue(), patch.boxes)

    def _count_tile_pixels(self, size: Size, request: CountRequest) -> int:
        """Return the tile pixels of an image of `size` with the exemplars of `request`."""
        if isinstance(self.bundle.settings, GauNetSettings):
            return math.prod(measure_density_tiles(self.bundle.settings, size))
        protocol = get_protocol(self.bundle.settings)
        scale = protocol.select_scale(size, get_box_sizes(np.array(request.boxes)) if request.boxes else None)
        return math.prod(protocol.measure_tiles(compute_scaled_size(size, scale)))

    def post_count(self, request: CountRequest, upload_first: bool = False, timeout: float = 600) -> httpx.Response:
        """Send `request` to /count. With `upload_first`, send the image to /images and count it by its ID."""
        fields = {"boxes": json.dumps(request.boxes)} if request.boxes else {}
        files = {"image": ("a.jpg", request.content)}
        if not upload_first:
            return self.client.post("/count", data=fields, files=files, timeout=timeout)
        image_id = self.client.post("/images", files=files).raise_for_status().json()["image_id"]
        return self.client.post("/count", data=fields | {"image_id": image_id})

    def time_count(self, request: CountRequest) -> tuple[float, httpx.Response]:
        """Send `request`, and return its latency in milliseconds and the response."""
        start = time.perf_counter()
        response = self.post_count(request)
        return 1000 * (time.perf_counter() - start), response


@contextmanager
def start_server(bundle: Bundle) -> Iterator[RunningServer]:
    """Serve `bundle` on a free port. The soak test soon fills its small cache, so any later growth is a leak."""
    command = [sys.executable, "-m", "tallyrt", "serve", "--model", str(bundle.path), "--port=0", "--cache-mb=100"]
    environment = {name: value for name, value in os.environ.items() if name != "TALLYRT_TOKEN"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        assert process.stderr is not None
        try:
            while not (line := process.stderr.readline()).startswith("serving"):
                if not line:
                    sys.exit("the server did not start")
                print(line, end="")
            print(line, end="")
            limits = httpx.Limits(max_connections=None)
            with httpx.Client(base_url=line.split()[-1], timeout=600, limits=limits, trust_env=False) as client:
                yield RunningServer(bundle, client, psutil.Process(process.pid))
        finally:
            process.terminate()
            print(process.stderr.read(), end="")


def measure_overhead(server: RunningServer, seconds: float = 36) -> None:
    """Print the latency of a small and a large image, in this process and over HTTP."""
    counter = tallyrt.load(server.bundle.path)
    for request in map(server.create_request, (384, 4000 if server.bundle.supports_exemplars else 2048)):
        rounds, deadline = list[tuple[float, float, float]](), time.monotonic() + seconds / 2
        while len(rounds) < 4 or time.monotonic() < deadline:
            start = time.perf_counter()
            counter.count(request.content, request.boxes)
            python_ms = 1000 * (time.perf_counter() - start)
            http_ms, response = server.time_count(request)
            worker_ms = float(response.headers["Server-Timing"].split("=")[-1])
            rounds.append((python_ms, http_ms, http_ms - worker_ms))
        python_ms, http_ms, outside_ms = map(median, zip(*rounds[1:], strict=True))
        print(
            f"overhead, {request.label}: Python {python_ms:.0f} ms, "
            f"HTTP {http_ms:.0f} ms ({http_ms / python_ms - 1:+.1%}), "
            f"of which {outside_ms:.1f} ms outside the worker; medians of {len(rounds) - 1}"
        )


def run_soak_test(server: RunningServer, seconds: float = 300) -> None:
    """Run concurrent clients and print the server's memory. Exit with 1 if a response differs from the serial one."""
    requests = [server.create_request(320 + 32 * index, index) for index in range(CLIENT_COUNT)]
    expected = [server.post_count(request).raise_for_status().json() for request in requests]
    deadline = time.monotonic() + seconds

    def run_client(client_index: int) -> list[bool]:
        matches: list[bool] = []
        while time.monotonic() < deadline:
            index = (client_index + len(matches)) % len(requests)
            response = server.post_count(requests[index], upload_first=client_index % 2 == 1)
            matches.append(response.json() == expected[index])
        return matches

    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        matches_by_client, resident_mb = pool.map(run_client, range(CLIENT_COUNT)), []
        for _ in range(10):
            time.sleep(seconds / 10)
            resident_mb.append(round(server.process.memory_info().rss / 1e6))
        matches = [match for client_matches in matches_by_client for match in client_matches]
    print(
        f"soak, {seconds:g} s: {sum(matches)} of {len(matches)} answers equal the serial ones; "
        f"resident MB: {resident_mb}"
    )
    if not all(matches):
        sys.exit(1)


def run_overload_test(server: RunningServer, seconds: float = 20) -> None:
    """Send ten times the requests that the server can handle. Print the latency by status, and how it recovers."""
    request = server.create_request(384)
    idle_ms = median(server.time_count(request)[0] for _ in range(5))
    with ThreadPoolExecutor(64) as pool:
        futures, start, interval = [], time.monotonic(), idle_ms / 1000 / 10
        for index in range(round(seconds / interval)):
            time.sleep(max(0, start + index * interval - time.monotonic()))
            futures.append(pool.submit(server.time_count, request))
        end = time.monotonic()
    drain_seconds, outcomes = time.monotonic() - end, [future.result() for future in futures]
    print(f"overload: {len(futures) / (end - start):.1f} requests a second, where it can serve {1000 / idle_ms:.1f}")
    for status in sorted({response.status_code for _, response in outcomes}):
        latencies = [ms for ms, response in outcomes if response.status_code == status]
        p50, p99 = np.percentile(latencies, [50, 99])
        print(f"  {len(latencies)} got {status}: median {p50:.0f} ms, 99th percentile {p99:.0f} ms")
    later_outcomes = [server.time_count(request) for _ in range(5)]
    later_statuses = sorted({response.status_code for _, response in later_outcomes})
    print(
        f"  the queue emptied in {drain_seconds:.1f} s; then statuses were {later_statuses} "
        f"and a count took {median(ms for ms, _ in later_outcomes):.0f} ms, against {idle_ms:.0f} ms before"
    )


def measure_fairness(server: RunningServer, seconds: float = 900) -> None:
    """Print a small request's latency while the most expensive accepted request runs, over its idle latency.

    The expensive request is the largest image and, with exemplars, also the largest with tiny objects. Each runs to its
    end, or for `seconds`. Exit with 1 if a 95th percentile exceeds `MAX_LATENCY_RATIO`.
    """
    small_request, random, p95_ratios = server.create_request(384), np.random.default_rng(0), []

    def time_small_request() -> float:
        time.sleep(random.uniform(0.2, 0.6))  # so that it arrives at any point of the expensive request's stages
        latency_ms, response = server.time_count(small_request)
        response.raise_for_status()
        return latency_ms

    def send_expensive_request(request: CountRequest) -> str:
        try:
            return f"took {server.post_count(request, timeout=seconds).raise_for_status().elapsed.seconds} s"
        except httpx.ReadTimeout:
            return f"was canceled after {seconds:g} s"

    idle_ms = median(time_small_request() for _ in range(15))
    for request in map(server.create_largest_request, (256, 48) if server.bundle.supports_exemplars else (256,)):
        with ThreadPoolExecutor(1) as pool:
            future, ratios = pool.submit(send_expensive_request, request), list[float]()
            while not (ratios and future.done()):
                ratios.append(time_small_request() / idle_ms)
        p50, p95, maximum = np.percentile(ratios, [50, 95, 100])
        p95_ratios.append(p95)
        print(
            f"fairness, {request.label}, which {future.result()}: {len(ratios)} small requests took "
            f"{p50:.2f}x (median), {p95:.2f}x (95th percentile) and {maximum:.2f}x (maximum) the idle {idle_ms:.0f} ms"
        )
    if max(p95_ratios) > MAX_LATENCY_RATIO:
        sys.exit(1)


def main() -> None:
    parts = {
        "overhead": measure_overhead,
        "soak": run_soak_test,
        "overload": run_overload_test,
        "fairness": measure_fairness,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("parts", nargs="*", help="overhead, soak, overload or fairness (default: all)")
    parser.add_argument("--seconds", type=float, help="the duration of each part (defaults: 36, 300, 20 and 900)")
    options = parser.parse_args()
    if unknown := set(options.parts) - parts.keys():
        parser.error(f"unknown part: {', '.join(unknown)}; choose from: {', '.join(parts)}")
    print(describe_machine())
    with start_server(Bundle.open(options.bundle)) as server:
        for name in options.parts or parts:
            parts[name](server, *([options.seconds] if options.seconds else []))


if __name__ == "__main__":
    main()
