"""Playing every scene with every way that a runtime has, each step in a process of its own."""

import importlib
import multiprocessing
import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import anyio

from ._judges import Trial, judge
from ._script import SEQUELS
from ._server import watching
from ._stage import Stage

LIMIT = 60


def examine(module):
    """Give an adapter's name, its versions, and for each question the verdicts on its trials."""
    adapter = importlib.import_module(module)
    # Processes are forked from one that has imported the runtime and run nothing, as hundreds of
    # imports would take many minutes.
    multiprocessing.set_forkserver_preload(
        [__name__, "trio", "httpcore2", module, *adapter.LAZY_IMPORTS]
    )
    with ThreadPoolExecutor(3) as pool:
        jobs = [
            pool.submit(_stop_and_go_on, adapter.BACKEND, stop, scene)
            for stop in adapter.STOPS
            for scene in stop.scenes
        ]
        jobs += [pool.submit(_leave, adapter.BACKEND, way) for way in adapter.LEAVE]
        trials = [trial for job in jobs for trial in job.result()]
    return adapter.NAME, {name: version(name) for name in adapter.PACKAGES}, judge(trials)


def _stop_and_go_on(backend, stop, scene):
    ways = {"next turn": stop.next_turns, "resume": stop.resumes, "give up": stop.give_ups}
    sequels = [(kind, way) for kind in SEQUELS[scene] for way in ways[kind]]
    trials = []
    with tempfile.TemporaryDirectory() as root:
        folder = Path(root, "first")
        folder.mkdir()
        first = _play(backend, stop, scene, folder, stop.options, first=True)
        if not SEQUELS[scene]:
            return [Trial(scene, "stop", (stop,), first, None)]
        for number, (kind, way) in enumerate(sequels):
            copy = shutil.copytree(folder, Path(root, str(number)))
            second = _play(backend, way, scene, copy, stop.options, first=False)
            trials.append(Trial(scene, kind, (stop, way), first, second))
    return trials


def _leave(backend, way):
    with tempfile.TemporaryDirectory() as root:
        log = _play(backend, way, "text", Path(root), {}, first=True)
    if not log.noted("left"):
        raise RuntimeError(f"{way.name!r} must end with `stage.linger()`")
    return [Trial("text", "leave", (way,), log, None)]


def _play(backend, way, scene, folder, options, *, first):
    with watching(scene) as (port, log):
        process = multiprocessing.get_context("forkserver").Process(
            target=_act, args=(backend, way, port, scene, folder, options, first)
        )
        process.start()
        process.join(LIMIT)
        if process.is_alive():
            process.kill()
            process.join()
            problem = f"did not end in {LIMIT} s"
        elif process.exitcode > 0:
            problem = "failed"
        elif first and not log.noted("stop"):
            problem = "never came to its stop"
        else:
            return log
    # A broken adapter must not read as a runtime's "no".
    output = (folder / "output").read_text()
    raise RuntimeError(f"{way.name!r} {problem} in the scene {scene!r}: {log.notes}\n{output}")


def _act(backend, way, port, scene, folder, options, first):
    output = os.open(folder / "output", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(output, 1)
    os.dup2(output, 2)

    async def main():
        stage = Stage(port, scene, folder, options, first=first)
        try:
            await way.act(stage)
        except Exception as error:
            if first:
                raise
            stage.note("raised", type(error).__name__, str(error))

    anyio.run(main, backend=backend)
