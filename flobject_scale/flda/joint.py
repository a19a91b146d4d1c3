"""The collapsed log joint, log P(words, flow, topics, components), as a shared term and a term for each image.

There are W words, T topics and L flow components. N counts tokens by word w, topic t, image i and component l.
"""

import numpy as np
from scipy.special import gammaln

from flobject_scale.flda.priors import Priors


def prior_moments(priors: Priors) -> np.ndarray:
    """Return the normal-inverse-Wishart prior as (L, 6) sums of 1, x, y, xx, xy, yy, to which flow vectors add."""
    sums = priors.kappa0[:, None] * priors.mu0
    squares = priors.lambda0 + sums[:, :, None] * priors.mu0[:, None, :]
    return np.column_stack([priors.kappa0, sums, squares[:, 0, 0], squares[:, 0, 1], squares[:, 1, 1]])


def word_term(word_counts: np.ndarray, priors: Priors) -> float:
    """Return the log joint's shared term, log P(words | topics), from the (W, T) counts of each word in each topic."""
    return _dirichlet_multinomial(word_counts.T, np.full(len(word_counts), priors.beta))


def image_terms(topic_counts: np.ndarray, component_counts: np.ndarray, moments: np.ndarray, priors: Priors) -> float:
    """Return some images' part of the log joint: the log probability of their topics, components and flow.

    Args:
        topic_counts: (images, T), N_it.
        component_counts: (images, T, L), N_itl.
        moments: (images, L, 6) sums over each component's flow, with `prior_moments` included.
    """
    flow_evidence = _log_normaliser(moments, priors) - _log_normaliser(prior_moments(priors), priors)
    return (
        _dirichlet_multinomial(topic_counts, priors.alpha)
        + _dirichlet_multinomial(component_counts, priors.gamma)
        + float(flow_evidence.sum() - component_counts.sum(dtype=float) * np.log(np.pi))
    )


def _dirichlet_multinomial(counts: np.ndarray, weights: np.ndarray) -> float:
    """Return the log probability of draws with (..., K) counts under Dirichlet priors, summed over the other axes."""
    totals = np.einsum("...k->...", counts)  # `sum` is slow over a short axis
    return _log_rising_factorials(counts, weights) - _log_rising_factorials(totals, weights.sum(-1))


def _log_rising_factorials(counts: np.ndarray, weights: np.ndarray) -> float:
    """Sum log Gamma(weight + count) - log Gamma(weight). `weights` has the shape of the last axes of `counts`."""
    weights = np.ravel(weights)
    nonzero = np.flatnonzero(counts != 0)  # the others add nothing, and with many topics they are most
    weight_index = nonzero % len(weights)
    return float((gammaln(weights[weight_index] + counts.ravel()[nonzero]) - gammaln(weights)[weight_index]).sum())


def _log_normaliser(moments: np.ndarray, priors: Priors) -> np.ndarray:
    """Return the log normaliser, less constants, of the normal-inverse-Wishart for (..., L, 6) moments, as (..., L)."""
    kappa, x, y, xx, xy, yy = np.moveaxis(moments, -1, 0)
    nu = kappa + priors.nu0 - priors.kappa0
    determinant = (xx - x * x / kappa) * (yy - y * y / kappa) - (xy - x * y / kappa) ** 2
    return gammaln(nu / 2) + gammaln((nu - 1) / 2) - nu / 2 * np.log(determinant) - np.log(kappa)
