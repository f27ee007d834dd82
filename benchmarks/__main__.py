"""Measures each benchmark group against its peers, and rewrites the table and the chart of docs/performance.md.

Run from the repository's root: python -m benchmarks [GROUP...] [--quick]
"""

import argparse
import time

from benchmarks import groups, report
from benchmarks.processes import run_in_new_process


def main() -> None:
    names = list(groups.GROUPS)
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__.splitlines()[0])
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"{', '.join(names)}; the others keep their rows")
    parser.add_argument("--quick", action="store_true", help="run on tiny sizes and leave the page unchanged")
    options = parser.parse_args()
    if unknown := set(options.groups) - set(names):
        parser.error(f"there is no group {min(unknown)!r}; choose from {', '.join(names)}")
    for name in options.groups or names:
        start = time.perf_counter()
        section = run_in_new_process(groups.run_group, name, options.quick, **groups.GROUPS[name].variables)
        table = report.format_table([section], with_targets=True)
        print(f"\n{table}\n\n{name} took {time.perf_counter() - start:.0f} s.\n", flush=True)
        if not options.quick:
            report.update_page(name, section, order=names)


if __name__ == "__main__":
    main()
