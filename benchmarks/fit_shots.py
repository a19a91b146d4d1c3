"""Fits the networks that judge cuts and gradual transitions, and scores them on films of sources that were held out.

It writes networks.npz here; the package's copy is in `flobject_scale/media`.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import nn

from benchmarks.common import sized, table
from benchmarks.edits import IN_TRANSITION, edited_film
from flobject_scale.media import cuts, frames, networks
from flobject_scale.media.gradual import RATE, Timelapse
from flobject_scale.media.track import Timed

WIDTH = 40
CROP = 96  # steps that are trained on together


class Examples(NamedTuple):
    changes: np.ndarray  # the features of each change that stands out
    is_cut: np.ndarray
    steps: np.ndarray  # the features of each step
    is_gradual: np.ndarray


def frames_of(film):
    with mock.patch.object(frames, "thumbnail_of", lambda thumbnail: thumbnail):
        yield from frames.frames_in_context(Timed(*each, 0) for each in zip(film.thumbnails, film.times, strict=True))


def examples_of(film):
    changes, is_cut, shot_at = [], [], dict(zip(film.times, film.shots, strict=True))

    def record(before, after, features=cuts.cut_features):
        if IN_TRANSITION not in (pair := (shot_at[before.time], shot_at[after.time])):
            changes.append(features(before, after))
            is_cut.append(pair[0] != pair[1])

    with mock.patch.multiple(cuts, cut_features=record, is_cut=lambda _: False):
        for frame in frames_of(film):
            cuts.starts_shot(frame)
    timelapse, random = Timelapse(), np.random.default_rng(len(film.times))
    skipped = random.random(len(film.times)) < random.choice([0, 0, 0.4]) * (film.times[1] < 0.05)
    for time, thumbnail, is_skipped in zip(film.times, film.thumbnails, skipped, strict=True):
        if not is_skipped:
            timelapse.add(time, thumbnail)
    nearest = np.searchsorted(film.times, timelapse.times - 1e-3).clip(max=len(film.times) - 1)
    kept = slice(20 * RATE)  # a film of few frames a second lasts for minutes
    return Examples(changes, is_cut, timelapse.features()[kept], (film.shots[nearest] == IN_TRANSITION)[kept])


def examples_from(seed, folds):
    return examples_of(edited_film(seed, folds))


class Network(nn.Module):
    """What `networks.chance_of` computes, with dropout and standardised features."""

    def __init__(self, features, width, layers):
        super().__init__()
        self.mean, self.deviation = features.mean(0), features.std(0) + 1e-3
        self.first, self.last = nn.Linear(features.shape[1], width), nn.Linear(width, 1)
        self.layers = nn.ModuleList(nn.Linear(3 * width, width) for _ in range(layers))

    def forward(self, features, noise=0.0):
        features = (features - self.mean) / self.deviation
        hidden = self.first(features + noise * torch.randn_like(features[:, :1])).relu()
        for number, layer in enumerate(self.layers):
            reach, steps = 2**number, torch.arange(hidden.shape[-2])
            around = [hidden[..., (steps + side * reach).clip(0, len(steps) - 1), :] for side in (-1, 0, 1)]
            hidden = hidden + layer(nn.functional.dropout(torch.cat(around, -1), 0.1, self.training)).relu()
        return self.last(hidden)[..., 0]

    @torch.no_grad()
    def arrays(self, name):
        first = self.first.weight / self.deviation
        arrays = {
            "in": first.T,
            "in.bias": self.first.bias - first @ self.mean,
            "taps": [layer.weight.T.numpy() for layer in self.layers],
            "taps.bias": [layer.bias.numpy() for layer in self.layers],
            "out": self.last.weight[0],
            "out.bias": self.last.bias,
        }
        return {f"{name}.{key}": np.asarray(value, np.float32) for key, value in arrays.items()}


def fitted(features, truth, layers, together, rounds):
    """A network that is trained on runs of so many rows together."""
    features, truth = (torch.from_numpy(np.concatenate(each).astype(np.float32)) for each in (features, truth))
    network = Network(features, WIDTH, layers)
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 6e-3, total_steps=rounds)
    for _ in range(rounds):
        rows = torch.randint(max(len(truth) - together, 1), (32 if together > 1 else 512, 1)) + torch.arange(together)
        loss = nn.functional.binary_cross_entropy_with_logits(
            network(features[rows], 0.12), truth[rows], 2 - truth[rows]
        )
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
    return network.eval()


def fit(examples, rounds):
    torch.manual_seed(0)
    changes, is_cut, steps, is_gradual = zip(*(each for each in examples if each.changes), strict=True)
    cut, gradual = fitted(changes, is_cut, 1, 1, rounds // 2), fitted(steps, is_gradual, 4, CROP, rounds)
    return cut.arrays("cut") | gradual.arrays("gradual")


def scores(weights, examples):
    """Precision and recall, by change and by step."""
    changes = [(row[None], [truth]) for each in examples for row, truth in zip(*each[:2], strict=True)]
    with mock.patch.object(networks, "_weights", return_value=weights):
        for name, pairs in (("cut", changes), ("gradual", [each[2:] for each in examples])):
            pairs = [(networks.chance_of(name, rows) > 0.5, truth) for rows, truth in pairs]
            found, truth = map(np.concatenate, zip(*pairs, strict=True))
            yield name, int(truth.sum()), *((found & truth).sum() / max(each.sum(), 1) for each in (found, truth))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--films", type=int, default=sized(2400, 6))
    films = parser.parse_args().films
    with ProcessPoolExecutor(2) as workers:
        known = list(workers.map(examples_from, range(1000, 1000 + films), [sized((0, 1, 2), (0, 1, 2, 3))] * films))
        held_out = list(workers.map(examples_from, range(films // 6 + 1), [sized((3,), (0, 1, 2, 3))] * films))
    weights = fit(known, sized(12_000, 10))
    np.savez(networks.WEIGHTS.name, **weights)
    table(["network", "true", "precision", "recall"], scores(weights, held_out))


if __name__ == "__main__":
    main()
