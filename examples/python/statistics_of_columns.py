"""Statistics of a table whose rows are spread over the devices, checked against NumPy in float64.

    python examples/python/statistics_of_columns.py
    allfold launch -n 3 -- python examples/python/statistics_of_columns.py

It prints the same bits on any devices, and for any number of them.
"""

import numpy as np

import allfold

SENSORS = 12


def main() -> None:
    # Readings near a million that spread by about 1, which a sum of squares in float32 would lose.
    random = np.random.default_rng(0)
    readings = (1e6 + random.normal(0, np.linspace(1, 2, SENSORS), (200_000, SENSORS))).astype("f4")
    exact = readings.astype(np.float64)

    with allfold.Group() as group:
        table = group.shard(readings)

        sensors = table.summary(axis=0)
        np.testing.assert_allclose(sensors.mean, exact.mean(axis=0), rtol=1e-6)
        np.testing.assert_allclose(sensors.std, exact.std(axis=0), rtol=1e-6)

        # A result for each row stays on the devices, and can be reduced in its turn.
        disagreement = table.std(axis=1)
        worst = disagreement.top_k(3)
        np.testing.assert_array_equal(worst.indices, np.argsort(-exact.std(axis=1))[:3])

        counts, edges = table.histogram(8, (1e6 - 4, 1e6 + 4))
        np.testing.assert_array_equal(counts, np.histogram(exact, edges)[0])

        # The running total of each sensor needs more digits than float32 has.
        totals = table.cumsum(axis=0, dtype=np.float64).max(axis=0)
        np.testing.assert_array_equal(totals, exact.sum(axis=0))

        if group.ranks[0].index == 0:
            print(f"the sensors spread by {sensors.std.tolist()}")
            print(f"they disagree most in the rows {worst.indices.tolist()}")
            print(f"the histogram is {counts.tolist()}")


if __name__ == "__main__":
    main()
