import cv2
import numpy as np
from scipy.spatial.distance import cdist

from flobject_scale.encoders.descriptors import learned_patches, learned_words
from flobject_scale.vision.hog import hog
from flobject_scale.vision.patches import patch_descriptors
from flobject_scale.vision.tokens import Tokens
from flobject_scale.vision.words import Vocabulary
from tests.support.films import scenery


def test_hog_matches_its_plain_twin():
    luma = cv2.cvtColor(scenery(0, 67, 42), cv2.COLOR_RGB2GRAY)
    padded = np.pad(np.pad(luma, 12, "reflect")[:64, :88].astype(float), 1, "reflect")
    gradient = padded[1:-1, 2:] - padded[1:-1, :-2] + 1j * (padded[2:, 1:-1] - padded[:-2, 1:-1])
    away = np.abs((np.angle(gradient)[..., None] * 9 / np.pi - np.arange(9) + 4.5) % 9 - 4.5)
    cells = (np.abs(gradient)[..., None] * (1 - away).clip(0)).reshape(8, 8, 11, 8, 9).sum(axis=(1, 3))
    patches = np.array([[cells[y : y + 4, x : x + 4].ravel() for x in range(8)] for y in range(5)])
    np.testing.assert_allclose(hog(luma), np.sqrt(patches / (patches.sum(axis=2, keepdims=True) + 128)), atol=0.005)


def test_a_word_is_the_nearest_centre():
    descriptors = np.concatenate([hog(scenery(seed)) for seed in range(2)])
    vocabulary = Vocabulary.learn(descriptors.reshape(-1, descriptors.shape[-1]), 30)
    distances = cdist(descriptors.reshape(-1, descriptors.shape[-1]) @ vocabulary.projection, vocabulary.centres)
    words = vocabulary.words(descriptors)
    assert words.shape == descriptors.shape[:2]
    assert len(np.unique(words)) == 30
    np.testing.assert_allclose(distances[np.arange(words.size), words.ravel()], distances.min(axis=1), atol=2e-4)


def test_descriptors_do_not_depend_on_where_memory_lies():
    picture, clutter, results = scenery(0, 171, 96), [], set()
    for size in range(1, 40):
        clutter.append(np.empty(16_000 + 4 * size, np.float32))
        results.add(patch_descriptors(picture, "contrast").tobytes())
    assert len(results) == 1


def test_training_and_queries_agree_on_learned_words():
    grid = np.random.default_rng(0).integers(-4, 5, (9, 16, 384), np.int8)
    tokens = Tokens(grid[0, 0], grid)
    patches = learned_patches(tokens, 128, 224)
    vocabulary = Vocabulary.learn(patches.reshape(-1, 384), 50)
    assert np.mean(learned_words(tokens, 128, 224, vocabulary) == vocabulary.words(patches)) > 0.99
