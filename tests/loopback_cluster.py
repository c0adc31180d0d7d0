"""A real Dask scheduler and workers, each a process of its own, that stay on 127.0.0.1."""

import json
import os
import subprocess
import sys
import time

_LOOPBACK = ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return found


class LoopbackCluster:
    def __init__(self, folder):
        self.folder = folder
        self.processes = []
        self.own_cache = folder / "cache_of_the_workers"

    def __enter__(self):
        file = self.folder / "scheduler.json"
        try:
            self.scheduler = self._start("scheduler", "--port=0", f"--scheduler-file={file}")
            wait_for(lambda: file.exists() and file.read_text().rstrip().endswith("}"))
        except BaseException:
            self.__exit__()
            raise
        self.address = json.loads(file.read_text())["address"]
        return self

    def __exit__(self, *exception):
        for process in self.processes:
            process.kill()
            process.wait()

    def add_worker(self, *flags, threads=1):
        return self._start("worker", self.address, "--no-nanny", f"--nthreads={threads}", *flags)

    def wait_for_workers(self, count):
        log = self.folder / "scheduler_0.log"
        wait_for(lambda: log.read_text().count("Starting worker compute stream") >= count)

    def _start(self, role, *flags):
        environment = {
            **os.environ,
            "OFFLINE_REPLAY_CACHE": str(self.own_cache),
            "DASK_TEMPORARY_DIRECTORY": str(self.folder),
            "DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES": "1",
            "PYTHONPATH": os.pathsep.join(sys.path),
        }
        command = [sys.executable, "-m", f"distributed.cli.dask_{role}", *flags, *_LOOPBACK]
        with (self.folder / f"{role}_{len(self.processes)}.log").open("w") as log:
            process = subprocess.Popen(
                command, cwd=self.folder, env=environment, stdout=log, stderr=log
            )
        self.processes.append(process)
        return process
