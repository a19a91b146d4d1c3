"""From a store's settings to the sampler's priors."""

from flobject_scale.flda.priors import Priors
from flobject_scale.settings import Train


def priors_of(settings: Train) -> Priors:
    """Return the priors of the training method that the settings name: lda, symmetric or anchored."""
    if settings.method == "lda":
        return Priors.lda(settings.topics, alpha=settings.alpha, beta=settings.beta)
    if settings.method == "symmetric":
        return Priors.symmetric(
            settings.topics, settings.components, alpha=settings.alpha, beta=settings.beta, gamma=settings.gamma
        )
    return Priors.anchored(
        settings.scene_topics,
        settings.object_topics,
        settings.components,
        alpha=settings.alpha,
        beta=settings.beta,
        scene_variance=settings.scene_variance,
    )
