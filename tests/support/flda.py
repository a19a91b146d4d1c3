"""FLDA as the equations read, one token at a time."""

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


def random_bits(seed, number):
    """The kernel's generator."""
    bits = (seed + (number + 1) * 0x9E3779B97F4A7C15) % 2**64
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ bits >> shift) * factor % 2**64
    return bits ^ bits >> 31


def uniforms(bits):
    return [((bits >> 21 * which) % 2**21 + 0.5) / 2**21 for which in range(3)]


def partition_of(words, flow, priors):
    partition = Partition(np.array([len(image) for image in words]), priors, seed=1, number=0)
    for image, arrays in enumerate(zip(words, flow, strict=True)):
        partition.fill(image, *arrays)
    return partition
