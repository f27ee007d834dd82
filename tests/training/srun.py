"""A mock srun that runs every task on this machine. Variables follow the srun(1) and sbatch(1) manual pages."""

import argparse
import os
import subprocess
import sys


def format_task_counts(tasks_per_node, node_count):
    return f"{tasks_per_node}(x{node_count})" if node_count > 1 else str(tasks_per_node)


def create_allocation_variables(task_count, node_count=1, job_name="rnnhub"):
    """Return the variables that salloc sets for --ntasks and --nodes. The node names are loopback addresses."""
    node_list = ",".join(["127.0.0.1"] * node_count)
    values = {"JOB_ID": 7, "JOB_NAME": job_name, "JOB_NUM_NODES": node_count, "NNODES": node_count}
    values |= {"NTASKS": task_count, "NPROCS": task_count, "JOB_NODELIST": node_list, "NODELIST": node_list}
    values |= {"TASKS_PER_NODE": format_task_counts(task_count // node_count, node_count)}
    return {f"SLURM_{name}": str(value) for name, value in values.items()}


def create_batch_variables(task_count, node_count=1):
    """The batch script is task 0 on the first node, and has no SLURM_STEP_* variables."""
    indices = {f"SLURM_{name}": "0" for name in ("PROCID", "LOCALID", "NODEID", "GTIDS")}
    return create_allocation_variables(task_count, node_count) | indices


def create_task_variables(task_count, node_count=1, rank=0):
    """Return the variables that srun adds for one task of a step."""
    tasks_per_node = task_count // node_count
    values = {"STEP_ID": 0, "STEP_NUM_TASKS": task_count, "STEP_NUM_NODES": node_count, "NTASKS": task_count}
    values |= {"STEP_TASKS_PER_NODE": format_task_counts(tasks_per_node, node_count)}
    values |= {"STEP_NODELIST": ",".join(["127.0.0.1"] * node_count)}
    values |= {"PROCID": rank, "NODEID": rank // tasks_per_node, "LOCALID": rank % tasks_per_node}
    return {f"SLURM_{name}": str(value) for name, value in values.items()}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--cpus-per-task", type=int, default=1)  # SLURM 22.05 does not inherit it from sbatch
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    task_count, node_count = int(os.environ["SLURM_NTASKS"]), int(os.environ["SLURM_JOB_NUM_NODES"])
    shared = os.environ | {"SLURM_CPUS_PER_TASK": str(options.cpus_per_task)}
    tasks = [
        subprocess.Popen(options.command, env=shared | create_task_variables(task_count, node_count, rank))
        for rank in range(task_count)
    ]
    statuses = [task.wait() for task in tasks]
    sys.exit(max(status if status >= 0 else 128 - status for status in statuses))


if __name__ == "__main__":
    main()
