"""The collapsed log joint, log P(words, flow, topics, components), as a shared term and a term for each image."""

import numpy as np
from scipy.special import gammaln

from flobject_scale.flda.priors import Priors


def prior_moments(priors: Priors) -> np.ndarray:
    """Return the normal-inverse-Wishart prior as (L, 6) sums of 1, x, y, xx, xy, yy, to which flow vectors add."""
    sums = priors.kappa0[:, None] * priors.mu0
    squares = priors.lambda0 + sums[:, :, None] * priors.mu0[:, None, :]
    return np.column_stack([priors.kappa0, sums, squares[:, 0, 0], squares[:, 0, 1], squares[:, 1, 1]])


def word_term(word_counts: np.ndarray, priors: Priors) -> float:
    """Return the log joint's shared term, from N_wt (W, T)."""
    return _dirichlet_multinomial(word_counts.T, np.full(len(word_counts), priors.beta))


def image_terms(topic_counts: np.ndarray, component_counts: np.ndarray, moments: np.ndarray, priors: Priors) -> float:
    """Sum images' terms, from N_it (images, T), N_itl (images, T, L) and moments (images, L, 6) with the prior's."""
    prior = prior_moments(priors)
    flow = _log_normaliser(moments, priors) - _log_normaliser(prior, priors)
    return (
        _dirichlet_multinomial(topic_counts, priors.alpha)
        + _dirichlet_multinomial(component_counts, priors.gamma)
        + float(flow.sum() - component_counts.sum(dtype=float) * np.log(np.pi))
    )


def _dirichlet_multinomial(counts: np.ndarray, weights: np.ndarray) -> float:
    sizes = np.einsum("...k->...", counts)  # `sum` is slow over a short axis
    return _log_rising(counts, weights) - _log_rising(sizes, weights.sum(-1))


def _log_rising(counts: np.ndarray, weights: np.ndarray) -> float:
    """Sum log Gamma(weight + count) - log Gamma(weight) where the count is not 0. With many topics, most are."""
    cells, weights = np.flatnonzero(counts != 0), np.ravel(weights)
    which = cells % len(weights)
    return float((gammaln(weights[which] + counts.ravel()[cells]) - gammaln(weights)[which]).sum())


def _log_normaliser(moments: np.ndarray, priors: Priors) -> np.ndarray:
    kappa, x, y, xx, xy, yy = np.moveaxis(moments, -1, 0)
    nu = kappa + priors.nu0 - priors.kappa0
    determinant = (xx - x * x / kappa) * (yy - y * y / kappa) - (xy - x * y / kappa) ** 2
    return gammaln(nu / 2) + gammaln((nu - 1) / 2) - nu / 2 * np.log(determinant) - np.log(kappa)
