"""FLDA as the equations read, one token at a time."""

from collections import deque
from itertools import groupby, pairwise

import numpy as np
from scipy import stats

from flobject_scale.flda.partition import Partition


def conditional(token, z, c, images, words, flow, priors, vocabulary_size, mistake=None):
    """P(topic, component) of one token given all the others, as a (T, L) table."""
    others = np.arange(len(z)) != token
    has_flow = ~np.isnan(flow[:, 0])
    here = others & (images == images[token])
    table = np.zeros(priors.gamma.shape)
    for t, k in np.ndindex(table.shape):
        word = (np.sum(others & (z == t) & (words == words[token])) + priors.beta) / (
            np.sum(others & (z == t)) + vocabulary_size * priors.beta
        )
        table[t, k] = word * (np.sum(here & (z == t)) + priors.alpha[t])
        if has_flow[token]:
            counted = (images == images[token]) if mistake == "equation 10 as printed" else here
            shares = np.bincount(c[counted & has_flow & (z == t)], minlength=priors.components) + priors.gamma[t]
            members = (images == images[token]) if mistake == "token left in its Gaussian" else here
            density = _student(flow[token], flow[members & has_flow & (c == k)], priors, k, mistake)
            table[t, k] *= shares[k] / shares.sum() * density
    return table / table.sum()


def _student(vector, members, priors, k, mistake):
    kappa, nu = priors.kappa0[k] + len(members), priors.nu0[k] + len(members)
    mean = (priors.kappa0[k] * priors.mu0[k] + members.sum(axis=0)) / kappa
    scatter = priors.lambda0[k] + members.T @ members
    scatter = scatter + priors.kappa0[k] * np.outer(priors.mu0[k], priors.mu0[k]) - kappa * np.outer(mean, mean)
    freedom = nu if mistake == "nu degrees of freedom" else nu - 1
    return stats.multivariate_t.pdf(vector, mean, scatter * (kappa + 1) / (kappa * freedom), freedom)


def uniform(seed, number):
    """The kernel's generator."""
    bits = (seed + (number + 1) * 0x9E3779B97F4A7C15) % 2**64
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ bits >> shift) * factor % 2**64
    return bits / 2**64


def scan_order(tokens):
    """The tokens as the kernel visits them: eight lanes take turns, each with a run of one flow from its image."""
    waiting, lanes = deque(pairwise(tokens.starts.tolist())), [None] * 8
    while waiting or any(lanes):
        for lane, runs in enumerate(lanes):
            if runs:
                yield from runs.popleft()
            elif runs is not None:
                lanes[lane] = None
            elif waiting:
                flows = groupby(range(*waiting.popleft()), lambda token: tokens.flow[token].tobytes())
                lanes[lane] = deque(list(run) for _, run in flows)


def partition_of(words, flow, priors):
    partition = Partition(np.array([len(image) for image in words]), priors, seed=1, number=0)
    for image, arrays in enumerate(zip(words, flow, strict=True)):
        partition.fill(image, *arrays)
    return partition
