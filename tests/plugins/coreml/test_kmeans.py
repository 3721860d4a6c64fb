import numpy as np
import pytest
from coremltools._deps import kmeans1d

from qplug_coreml.kmeans import cluster

DISTRIBUTIONS = {
    "normal": lambda rng: rng.normal(0, 0.02, 20_000),
    "heavy tails": lambda rng: rng.standard_t(2, 5_000) / 100,
    "one-sided": lambda rng: rng.uniform(0.5, 3, 20_000),
    "huge outliers": lambda rng: np.append(rng.normal(0, 1e-4, 5_000), [-60_000, 3, 500]),
    "mostly zeros of both signs": lambda rng: rng.normal(0, 1, 20_000) * (rng.random(20_000) < 0.1),
    "far apart clumps": lambda rng: rng.choice([-8, 0.001, 1], 5_000) * rng.uniform(1, 1.2, 5_000),
    "barely too many values": lambda rng: rng.permutation(260) / 7,
}


@pytest.mark.parametrize("size", [2, 4, 8, 16, 64, 256])
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_error_is_within_one_percent_of_the_exact_optimum(name, size):
    weights = DISTRIBUTIONS[name](np.random.default_rng(0)).astype(np.float16)
    table, indices = cluster(weights, size)

    values, counts = np.unique(weights.astype(np.float64), return_counts=True)
    exact = kmeans1d.cluster(values, size, weights=counts)
    optimum = counts @ (np.float16(exact.centroids)[exact.clusters] - values) ** 2
    assert table.shape == (size,)
    assert np.sum((table[indices] - weights.astype(np.float64)) ** 2) <= 1.01 * optimum


def test_each_weight_takes_its_nearest_entry_in_any_layout():
    weights = np.random.default_rng(0).normal(size=(6, 50, 9)).astype(np.float16)[:, ::2].swapaxes(0, 2)
    table, indices = cluster(weights, 16)
    distances = np.abs(weights[..., None].astype(np.float64) - table)
    assert (table.dtype, indices.dtype) == (np.float16, np.uint8)
    assert np.array_equal(np.abs(weights.astype(np.float64) - table[indices]), distances.min(-1))


@pytest.mark.parametrize("values", [[0], [0.0, -0.0, 1, 2, 3], [-65504, 65504], [6e-8, 1.2e-7, -6e-8]])
def test_few_values_are_kept_exactly(values):
    weights = np.float16(values * 10)
    table, indices = cluster(weights, 4)
    assert len(table) == 4
    assert np.array_equal(table[indices], weights)
