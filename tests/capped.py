"""Run pipeline calls under memory and CPU time limits, and print each result. Usage: CALLS.json

A call is [a model directory, a key of INPUTS or null to only load the model].
"""

import json
import math
import re
import resource
import sys
import time
from pathlib import Path

import numpy as np

import rnnhub
from rnnhub.tasks import TASKS

HEADROOM_BYTES, CPU_SECONDS_PER_CALL = 300 * 2**20, 10

INPUTS = {
    "long text": lambda: "a " * 5_000_001,
    "long sequence": lambda: np.zeros((2_000_001, 2), np.float32),
    "deep tree": lambda: "(1 " * 50_000 + "a" + ")" * 50_000,
    "wide tree": lambda: "(1" + " (1 a)" * 5001 + ")",
    "long recording": lambda: Path(sys.argv[1]).with_name("long.flac"),
    "long samples": lambda: {"raw": np.broadcast_to(np.float32(0), 25 * 3600 * 16_000), "sampling_rate": 16_000},
}


def set_resource_limit(resource_id, limit):
    resource.setrlimit(resource_id, (limit, resource.getrlimit(resource_id)[1]))


def run_call(directory, input_name):
    set_resource_limit(resource.RLIMIT_CPU, math.ceil(time.process_time()) + CPU_SECONDS_PER_CALL)
    try:
        pipeline = rnnhub.pipeline(directory)
        if input_name:
            pipeline(INPUTS[input_name]())
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "accepted"


if __name__ == "__main__":
    for task in TASKS.values():
        task.load_class("Model"), task.load_class("Pipeline")
    used = int(re.search(r"VmData:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024
    set_resource_limit(resource.RLIMIT_DATA, used + HEADROOM_BYTES)
    for call in json.loads(Path(sys.argv[1]).read_bytes()):
        print(json.dumps(run_call(*call)), flush=True)
