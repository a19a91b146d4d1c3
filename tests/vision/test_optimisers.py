import numpy as np

from flobject_scale.vision.optimisers import orthogonalised


def test_orthogonalising_applies_the_quintic_to_each_singular_value():
    matrix = np.random.default_rng(0).normal(size=(433, 48)) * np.geomspace(1, 1e-4, 48)
    matrix /= np.linalg.norm(matrix)
    left, values, right = np.linalg.svd(matrix, full_matrices=False)
    for _ in range(4):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    np.testing.assert_allclose(orthogonalised(matrix.astype(np.float32)), left * values @ right, atol=1e-4)
