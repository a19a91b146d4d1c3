"""Fits the networks that judge cuts and gradual transitions, and scores them on films of sources that were held out.

It then fits them to all films, and writes networks.npz here; the package's copy is in `flobject_scale/media`.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import nn

from benchmarks.common import sized, table
from benchmarks.disturbances import disturbed
from benchmarks.edits import IN_TRANSITION, Film, edited_film
from flobject_scale.media.extraction import frames
from flobject_scale.media.shot_detection import cuts, networks
from flobject_scale.media.shot_detection.gradual import RATE, Timelapse
from flobject_scale.media.video.track import Timed

WIDTH = 56
NOISE = 0.12  # deviations by which each feature of a run is shifted
CROP = 96  # steps that are trained on together


class Examples(NamedTuple):
    changes: np.ndarray  # the features of each change that stands out
    is_cut: np.ndarray
    steps: np.ndarray  # the features of each step
    is_gradual: np.ndarray  # whether each step is in a transition, and whether it is in the middle of one


def frames_of(film):
    with mock.patch.object(frames, "thumbnail_of", lambda thumbnail: thumbnail):
        yield from frames.frames_in_context(Timed(*each, 0) for each in zip(film.thumbnails, film.times, strict=True))


def change_examples(film):
    """The features of each change that the network is asked about, and whether it is a cut."""
    changes, is_cut = [], []
    shot_at = dict(zip(film.times, film.shots, strict=True))

    def record(before, after, features=cuts.cut_features):
        if IN_TRANSITION not in (pair := (shot_at[before.time], shot_at[after.time])):
            changes.append(features(before, after))
            is_cut.append(pair[0] != pair[1])

    with mock.patch.multiple(cuts, cut_features=record, is_cut=lambda _: False):
        for frame in frames_of(film):
            cuts.starts_shot(frame)
    return changes, is_cut


def step_examples(film):
    """The features and the truth of each step: as the film is, and disturbed and backwards at another speed."""
    random = np.random.default_rng(len(film.times))
    versions = [film]
    if film.times[1] < 0.11:
        times = film.times * np.exp(random.uniform(-0.7, 0.3))
        backwards = Film(film.thumbnails[::-1], times, film.shots[::-1], film.is_middle[::-1])
        versions.append(disturbed(backwards, random))
    features, truth = zip(*(steps_of(version, random) for version in versions), strict=True)
    return np.concatenate(features), np.concatenate(truth)


def steps_of(film, random):
    timelapse = Timelapse()
    # Some films lose frames, as in a recording that could not keep up.
    dropped = random.random(len(film.times)) < random.choice([0, 0, 0.4]) * (film.times[1] < 0.05)
    for time, thumbnail, is_dropped in zip(film.times, film.thumbnails, dropped, strict=True):
        if not is_dropped:
            timelapse.add(time, thumbnail)
    nearest = np.searchsorted(film.times, timelapse.times - 1e-3).clip(max=len(film.times) - 1)
    # A transition of a step or two is seen from the steps beside it, so they count as part of it.
    is_inside = film.shots == IN_TRANSITION
    near_middle = np.abs(film.times[:, None] - film.times[film.is_middle]).min(axis=1, initial=np.inf) < 1 / RATE
    truth = np.column_stack([is_inside | near_middle, film.is_middle])[nearest]
    kept = slice(25 * RATE if film.times[1] < 0.11 else 6 * RATE)  # one of few frames a second has no transitions
    return timelapse.features()[kept], truth[kept]


def examples_from(seed, folds):
    film = edited_film(seed, folds)
    return Examples(*change_examples(film), *step_examples(film))


class Network(nn.Module):
    """What `networks.chance_of` computes, from standardised features and with dropout."""

    def __init__(self, inputs, layers, outputs):
        super().__init__()
        self.first = nn.Linear(inputs, WIDTH)
        self.layers = nn.ModuleList(nn.Linear(3 * WIDTH, WIDTH) for _ in range(layers))
        self.last = nn.Linear(WIDTH, outputs)

    def forward(self, features):
        """Take runs, steps and features to runs, steps and logits."""
        hidden = self.first(features).relu()
        for number, layer in enumerate(self.layers):
            reach = 2**number
            kept = hidden * nn.functional.dropout(torch.ones_like(hidden[:, :1]), 0.1, self.training)
            padded = torch.cat([kept[:, :1].expand(-1, reach, -1), kept, kept[:, -1:].expand(-1, reach, -1)], 1)
            hidden = hidden + layer(torch.cat([padded[:, : -2 * reach], kept, padded[:, 2 * reach :]], -1)).relu()
        return self.last(hidden)

    @torch.no_grad()
    def arrays(self, mean, deviation):
        """The weights for features that are not standardised."""
        first = self.first.weight / deviation
        arrays = {
            "in": first.T,
            "in.bias": self.first.bias - first @ mean,
            "taps": [layer.weight.T.numpy() for layer in self.layers],
            "taps.bias": [layer.bias.numpy() for layer in self.layers],
            "out": self.last.weight.T,
            "out.bias": self.last.bias,
        }
        return {key: np.asarray(value, np.float32) for key, value in arrays.items()}


def fitted(name, features, truth, layers, together, rounds):
    """The weights of a network that is trained on runs of so many rows together."""
    torch.manual_seed(0)
    features, truth = (torch.from_numpy(np.concatenate(parts, dtype=np.float32)) for parts in (features, truth))
    truth = truth.reshape(len(truth), -1)
    mean = features.mean(0)
    deviation = features.std(0) + 1e-3
    features = ((features - mean) / deviation).contiguous()
    network = Network(features.shape[1], layers, truth.shape[1])
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 6e-3, total_steps=rounds)
    runs = 24 if together > 1 else 512
    for _ in range(rounds):
        rows = torch.randint(max(len(truth) - together, 1), (runs, 1)) + torch.arange(together)
        batch = nn.functional.embedding(rows, features) + NOISE * torch.randn(runs, 1, features.shape[1])
        weight = 2 - truth[rows][..., :1]  # a false change of shot costs twice as much as a missed one
        loss = nn.functional.binary_cross_entropy_with_logits(network(batch), truth[rows], weight)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
    return {f"{name}.{key}": array for key, array in network.arrays(mean, deviation).items()}


def fit(examples, rounds):
    changes, is_cut, steps, is_gradual = zip(*(film for film in examples if film.changes), strict=True)
    return fitted("cut", changes, is_cut, 1, 1, rounds // 2) | fitted("gradual", steps, is_gradual, 4, CROP, rounds)


def scores(weights, examples):
    """Precision and recall, by change and by step."""
    changes = [(row[None], [truth]) for film in examples for row, truth in zip(film.changes, film.is_cut, strict=True)]
    steps = [(film.steps, film.is_gradual[:, 0]) for film in examples]
    with mock.patch.object(networks, "_weights", return_value=weights):
        for name, pairs in (("cut", changes), ("gradual", steps)):
            found = np.concatenate([networks.chance_of(name, rows)[:, 0] > 0.5 for rows, _ in pairs])
            truth = np.concatenate([truth for _, truth in pairs])
            right = (found & truth).sum()
            yield name, int(truth.sum()), right / max(found.sum(), 1), right / max(truth.sum(), 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--films", type=int, default=sized(2400, 6))
    films = parser.parse_args().films
    with ProcessPoolExecutor(2) as workers:
        known = list(workers.map(examples_from, range(1000, 1000 + films), [sized((0, 1, 2), (0, 1, 2, 3))] * films))
        held_out = list(workers.map(examples_from, range(max(films // 4, 2)), [sized((3,), (0, 1, 2, 3))] * films))
    rounds = sized(22_000, 10)
    table(["network", "true", "precision", "recall"], scores(fit(known, rounds), held_out))
    np.savez(networks.WEIGHTS_FILE.name, **fit(known + held_out, rounds))


if __name__ == "__main__":
    main()
