"""From a store's settings to the sampler's priors."""

from flobject_scale.flda.priors import Priors
from flobject_scale.settings import Train


def priors_of(settings: Train) -> Priors:
    alpha, beta = settings.alpha, settings.beta
    if settings.method == "lda":
        return Priors.lda(settings.topics, alpha=alpha, beta=beta)
    if settings.method == "symmetric":
        return Priors.symmetric(settings.topics, settings.components, alpha=alpha, beta=beta, gamma=settings.gamma)
    shape = settings.scene_topics, settings.object_topics, settings.components
    return Priors.anchored(*shape, alpha=alpha, beta=beta, scene_variance=settings.scene_variance)
