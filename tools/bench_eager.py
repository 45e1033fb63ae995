"""Times cached eager calls on small tensors against the same work in NumPy. The target is 10 microseconds more."""

import timeit

import numpy as np

from refrt import eager

CALLS, ROUNDS = 500, 40


def main():
    x = np.ones((4, 4), np.float32)
    a, shape, row, ops = eager.tensor(x), eager.tensor([2, 8]), [1, 2, 3, 4], eager.ops
    pairs = {
        "ops.add(a, a)": (lambda: ops.add(a, a), lambda: np.add(x, x)),
        "a + a": (lambda: a + a, lambda: x + x),
        "a * 2": (lambda: a * 2, lambda: x * 2),
        "ops.add(array, array)": (lambda: ops.add(x, x), lambda: np.add(x, x)),
        "ops.relu(a)": (lambda: ops.relu(a), lambda: np.maximum(x, 0)),
        "ops.matmul(a, a)": (lambda: ops.matmul(a, a), lambda: x @ x),
        "ops.transpose(a, perm=[1, 0])": (lambda: ops.transpose(a, perm=[1, 0]), lambda: x.transpose(1, 0)),
        "ops.reshape(a, shape)": (lambda: ops.reshape(a, shape), lambda: x.reshape(2, 8)),
        "ops.reshape(a, [2, 8])": (lambda: ops.reshape(a, [2, 8]), lambda: x.reshape([2, 8])),
        "a + [1, 2, 3, 4]": (lambda: a + row, lambda: x + row),
    }
    print(f"{'microseconds':32}{'eager':>8}{'NumPy':>8}{'more':>8}")
    for name, pair in pairs.items():
        rounds = [[timeit.timeit(call, number=CALLS) / CALLS * 1e6 for call in pair] for _ in range(ROUNDS)]
        ours, theirs = np.min(rounds, axis=0)
        print(f"{name:32}{ours:8.1f}{theirs:8.1f}{ours - theirs:8.1f}")


if __name__ == "__main__":
    main()
