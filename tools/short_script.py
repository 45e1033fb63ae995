"""What a user's short script does, for the benchmark to time as a whole process. It prints its peak memory in KiB.

    python tools/short_script.py JOB

JOB is a pickle that whole_processes.py writes. A forking script loads, and prints what a worker holds for itself alone.
It imports no more than such a script would.
"""

import os
import pickle
import signal
import sys


def load_in_refrt(model, threads, options):
    import refrt

    return refrt.load(model, threads=threads, **options).run


def load_in_onnxruntime(model, threads, options):
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, settings, **options)
    return lambda feeds: session.run(None, feeds)


def print_memory(file, field):
    with open(f"/proc/self/{file}") as lines:
        print(next(line.split()[1] for line in lines if line.startswith(field)), flush=True)


def main(engine, model, feeds, threads, options, runs, forks):
    run = {"refrt": load_in_refrt, "onnxruntime": load_in_onnxruntime}[engine](model, threads, options)
    if not forks:
        for _ in range(runs):
            run(feeds)
        print_memory("status", "VmHWM:")
        return

    def worker(afterwards):
        if not (process := os.fork()):
            for _ in range(runs):
                run(feeds)
            afterwards()
            os._exit(0)
        return os.waitpid(process, os.WUNTRACED)

    # A page of a mapped file counts as a process's own until another maps it, so a first worker stays alive.
    first, _ = worker(lambda: os.kill(os.getpid(), signal.SIGSTOP))
    _, status = worker(lambda: print_memory("smaps_rollup", "Private_Dirty:"))
    os.kill(first, signal.SIGKILL)
    sys.exit(os.waitstatus_to_exitcode(status))


if __name__ == "__main__":
    with open(sys.argv[1], "rb") as job:
        main(**pickle.load(job))
