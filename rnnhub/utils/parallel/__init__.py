"""Torch's thread pool in a process that forks, shares its CPUs or has a CPU quota."""
