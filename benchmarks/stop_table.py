"""What trioagent and its peers do at a stop, as a scripted model server sees it.

uv run --isolated --group peers python benchmarks/stop_table.py [--details] [RUNTIME ...]
"""

import argparse
import multiprocessing
import os
import platform
import textwrap
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from offline import OFFLINE
from stop_cases._judges import GRADES
from stop_cases._trials import examine

RUNTIMES = (
    "trioagent",
    "adk",
    "agno",
    "dbos",
    "langgraph",
    "microsoft",
    "openai_agents",
    "pydantic_ai",
)


def print_table(columns):
    names, versions, answers = zip(*columns, strict=True)
    print("| At a stop | " + " | ".join(names) + " |")
    print("|---" * (len(names) + 1) + "|")
    for question in answers[0]:
        print(f"| {question} | " + " | ".join(each[question].cell.grade for each in answers) + " |")
    for question in answers[0]:
        print(f"\n**{question}**\n")
        alike = defaultdict(list)
        for name, each in zip(names, answers, strict=True):
            alike[each[question].cell[:2]].append(name)
        for grade, words in sorted(alike, key=lambda cell: GRADES.index(cell[0])):
            print(f"- {', '.join(alike[grade, words])}: {grade} ({words}).")
    packages = (f"{name} {number}" for each in versions for name, number in each.items())
    print(f"\nPython {platform.python_version()}, {', '.join(packages)}.")


def print_details(columns):
    for question in columns[0][2]:
        grades = Counter(v.grade for _, _, answers in columns for v in answers[question].verdicts)
        print(f"\n## {question}\n\nTrials: " + ", ".join(f"{grades[g]} {g}" for g in GRADES) + ".")
        for name, _, answers in columns:
            print(f"\n### {name}\n")
            for verdict in answers[question].verdicts:
                print(f"- {verdict.done}. **{verdict.grade}**: {verdict.words}\n")
                print(textwrap.indent(verdict.seen, " " * 6), end="\n\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("runtimes", nargs="*", help=f"some of {', '.join(RUNTIMES)}; else all")
    parser.add_argument("--details", action="store_true", help="print every trial")
    arguments = parser.parse_args()
    if unknown := set(arguments.runtimes) - set(RUNTIMES):
        parser.error(f"no adapter for {', '.join(unknown)}; choose from {', '.join(RUNTIMES)}")
    # A fork server does not inherit `sys.path` in every Python.
    os.environ.update(OFFLINE, PYTHONPATH=str(Path(__file__).resolve().parent))
    modules = [f"stop_cases.{runtime}" for runtime in arguments.runtimes or RUNTIMES]
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(2, spawn, max_tasks_per_child=1) as pool:
        columns = list(pool.map(examine, modules))
    print_table(columns)
    if arguments.details:
        print_details(columns)


if __name__ == "__main__":
    main()
