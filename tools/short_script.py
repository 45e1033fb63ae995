"""What a user's short script does, for the benchmark to time as a whole process. It prints its peak memory in KiB.

    python tools/short_script.py JOB

JOB is a pickle that whole_processes.py writes. A forking script loads, and prints what a worker holds for itself alone.
It imports no more than such a script would.
"""

import os
import pickle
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
    if forks and os.fork():
        sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
    for _ in range(runs):
        run(feeds)
    if forks:
        print_memory("smaps_rollup", "Private_Dirty:")
        os._exit(0)
    print_memory("status", "VmHWM:")


if __name__ == "__main__":
    with open(sys.argv[1], "rb") as job:
        main(**pickle.load(job))
