"""k-means with the points divided among the ranks, checked against NumPy on all of them.

    python examples/python/k_means.py
    allfold launch -n 3 -- python examples/python/k_means.py

The points are integers, so their sums are exact, and any number of ranks finds the same centres.
"""

import numpy as np
from numpy.typing import NDArray

import allfold

CLUSTERS, STEPS = 4, 10

Points = NDArray[np.int64]
Centres = NDArray[np.float64]


def tally(points: Points, centres: Centres) -> tuple[Points, Points]:
    """The sum and the number of the points that are nearest to each centre."""
    nearest = np.linalg.norm(points[:, None] - centres, axis=2).argmin(axis=1)
    sums = np.zeros(centres.shape, np.int64)
    np.add.at(sums, nearest, points)
    return sums, np.bincount(nearest, minlength=CLUSTERS).astype(np.int64)


def cluster(rank: allfold.Rank, points: Points) -> Centres:
    own = np.array_split(points, rank.size)[rank.index]
    centres = own[:CLUSTERS].astype(np.float64)
    rank.broadcast(centres, root=0)
    for _ in range(STEPS):
        with rank.scope("tally"):
            sums, counts = tally(own, centres)
        rank.all_reduce_list([sums, counts], "sum")
        centres = sums / counts[:, None]
    return centres


def main() -> None:
    random = np.random.default_rng(0)
    corners = np.array([[0, 0], [0, 1000], [1000, 0], [1000, 1000]])
    points = (np.tile(corners, (5000, 1)) + random.normal(0, 200, (20_000, 2))).astype(np.int64)

    expected = points[:CLUSTERS].astype(np.float64)
    for _ in range(STEPS):
        sums, counts = tally(points, expected)
        expected = sums / counts[:, None]

    with allfold.Group(devices="cpu") as group:
        for centres in group.run(lambda rank: cluster(rank, points)):
            np.testing.assert_array_equal(centres, expected)
        if group.ranks[0].index == 0:
            print(f"the centres are {centres.round(1).tolist()}")


if __name__ == "__main__":
    main()
