import json
import os
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
from PIL import Image

import tallyrt
from tallyrt.core.images import read_image
from tallyrt.outputs.formats import result_to_json
from tallyrt.samples import COINS, render_crowd_scene


def test_ray_job_matches_local_counts_after_a_worker_is_killed_and_stays_on_loopback(
    counter, bundle, coin_prompt, tmp_path
):
    """The worker is killed while it reads the sixth image, a pipe, which is the second of its task."""
    names, coins = [f"{index}.png" for index in range(8)], read_image(COINS.path)
    images = {
        name: np.ascontiguousarray(coins[20 * index :, 9 * index :][:96, :128]) for index, name in enumerate(names)
    }
    for name, pixels in images.items():
        Image.fromarray(pixels).save(tmp_path / name)
    (tmp_path / "2.png").write_text("damaged")
    (tmp_path / "5.png").rename(tmp_path / "later")
    os.mkfifo(tmp_path / "5.png")
    coin_prompt.save(tmp_path / "p")
    options = f"--model {bundle} --precision fp32 --prompt p --masks --format jsonl --ray --workers 1 --threads 1"
    command = [sys.executable, "-m", "tallyrt", "count", *names, *options.split()]
    environment = os.environ | {"HOME": str(tmp_path), "RAY_ADDRESS": "local"}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True) as job:
        try:
            pipe_descriptor = _wait_for_pipe_reader(tmp_path / "5.png", job)
            descendants = psutil.Process(job.pid).children(recursive=True)
            connections = [connection for process in descendants for connection in _list_connections(process)]
            (worker,) = (
                process
                for process in descendants
                if process.is_running() and "_CountActor" in " ".join(process.cmdline())
            )
            (tmp_path / "later").replace(tmp_path / "5.png")
            worker.kill()
            worker.wait(60)
            os.close(pipe_descriptor)
            rows = [json.loads(line) for line in job.communicate(timeout=300)[0].splitlines()]
        finally:
            job.kill()
    assert job.returncode == 1 and [row["source"] for row in rows] == names
    assert rows.pop(2)["error"].startswith("cannot read 2.png")
    assert rows == [
        result_to_json(row["source"], counter.count(images[row["source"]], prompt=coin_prompt, masks=True))
        for row in rows
    ]
    assert sum(row["count"] for row in rows) > 7
    assert {connection.laddr.ip.removeprefix("::ffff:") for connection in connections} <= {
        "127.0.0.1",
        "::1",
    } and connections


GPU_JOB_SCRIPT = """
import functools, sys
from unittest.mock import patch
import ray, ray.data, tallyrt

# Ray's resources are logical, so a cluster can declare a GPU that is absent. The actor runs on the CPU.
ray.init = functools.partial(ray.init, num_gpus=1)
counter = tallyrt.load(sys.argv[1], "openvino", precision="fp32")
type(counter).on_gpu = True
with patch.object(ray.data.Dataset, "map_batches", autospec=True, side_effect=ray.data.Dataset.map_batches) as spy:
    for frame in tallyrt.stream_on_ray(counter, sys.argv[2:], threads=1):
        print("frame", frame.source, frame.result.count, spy.call_args.kwargs["num_gpus"])
"""


def test_stream_on_ray_reserves_a_gpu_for_a_gpu_counter(crowd_bundle, tmp_path):
    names = [f"{index}.png" for index in range(9)]  # four blocks of unequal size
    for index, name in enumerate(names):
        Image.fromarray(render_crowd_scene()[16 * index :][:64, :64]).save(tmp_path / name)
    environment = os.environ | {"HOME": str(tmp_path), "RAY_ADDRESS": "local"}
    command = [sys.executable, "-c", GPU_JOB_SCRIPT, crowd_bundle, *names]
    job = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)
    assert job.returncode == 0, job.stderr
    rows = [line.split()[1:] for line in job.stdout.splitlines() if line.startswith("frame ")]
    sources, counts, gpu_counts = zip(*rows, strict=True)
    counter = tallyrt.load(crowd_bundle, "openvino", precision="fp32")
    assert list(sources) == names
    assert list(map(float, counts)) == pytest.approx([counter.count(tmp_path / name).count for name in names], abs=1e-3)
    assert set(gpu_counts) == {"1"}


def _wait_for_pipe_reader(pipe_path, job):
    """Wait until the job opens the named pipe for reading, and return a descriptor of its write end."""
    while job.poll() is None:
        try:
            return os.open(pipe_path, os.O_WRONLY | os.O_NONBLOCK)
        except OSError:
            time.sleep(0.1)
    raise AssertionError("the job ended early")


def _list_connections(process):
    try:
        return process.net_connections()
    except psutil.NoSuchProcess:
        return []
