"""FLDA's priors. They are arrays, so the anchored and the symmetric model share one sampler."""

from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

_PINNED = 1e5  # pseudo-counts far above the tokens of any one image
_FREE_NU0, _FREE_VARIANCE, _FREE_KAPPA0 = 50.0, 4.0, 0.01  # of the flow components other than the anchor


@dataclass(frozen=True)
class Priors:
    """Conjugate priors for T topics and L flow components an image, under the paper's names.

    Attributes:
        alpha: (T,) Dirichlet weight of each topic in an image.
        beta: Dirichlet weight of each word in a topic.
        gamma: (T, L) Dirichlet weight of each flow component in a topic.
        mu0, kappa0: (L, 2) and (L,); a component's mean is N(mu0, Sigma / kappa0).
        nu0, lambda0: (L,) and (L, 2, 2); its covariance Sigma is inverse-Wishart(nu0, lambda0).
        is_object: (T,) whether a topic stands for things that move on their own.
        uses_flow: False for plain LDA.
    """

    alpha: np.ndarray
    beta: float
    gamma: np.ndarray
    mu0: np.ndarray
    kappa0: np.ndarray
    nu0: np.ndarray
    lambda0: np.ndarray
    is_object: np.ndarray
    uses_flow: bool = True

    def __post_init__(self) -> None:
        """Raise ValueError unless the shapes agree and every prior is a proper distribution."""
        topics, components = self.gamma.shape
        shapes = {
            "alpha": (topics,),
            "is_object": (topics,),
            "mu0": (components, 2),
            "kappa0": (components,),
            "nu0": (components,),
            "lambda0": (components, 2, 2),
        }
        for name, shape in shapes.items():
            if getattr(self, name).shape != shape:
                raise ValueError(f"{name} has shape {getattr(self, name).shape}, and gamma calls for {shape}")
        positive = (self.alpha, self.beta, self.gamma, self.kappa0, self.nu0 - 1, np.linalg.eigvalsh(self.lambda0))
        if not (topics and components and all(np.all(np.greater(values, 0)) for values in positive)):
            raise ValueError("alpha, beta, gamma and kappa0 must be positive, nu0 above 1, lambda0 positive definite")

    @property
    def topics(self) -> int:
        """The number of topics, T."""
        return self.gamma.shape[0]

    @property
    def components(self) -> int:
        """The number of flow components in an image, L."""
        return self.gamma.shape[1]

    def arrays(self) -> dict[str, np.ndarray]:
        """Return its fields as named arrays, for saving."""
        return {field.name: np.asarray(getattr(self, field.name)) for field in fields(self)}

    @classmethod
    def symmetric(
        cls,
        topics: int = 2,
        components: int = 4,
        *,
        alpha: float = 1.0,
        beta: float = 0.1,
        gamma: float = 0.1,
        mu0: ArrayLike = (0.0, 0.0),
        kappa0: float = 0.01,
        nu0: float = 4.0,
        lambda0: ArrayLike = ((1.0, 0.0), (0.0, 1.0)),
    ) -> Self:
        """Return the paper's priors: all topics alike and all components alike. No topic is known to be the objects."""
        return cls(
            alpha=np.full(topics, alpha, float),
            beta=beta,
            gamma=np.full((topics, components), gamma, float),
            mu0=np.full((components, 2), mu0, float),
            kappa0=np.full(components, kappa0, float),
            nu0=np.full(components, nu0, float),
            lambda0=np.full((components, 2, 2), lambda0, float),
            is_object=np.zeros(topics, bool),
        )

    @classmethod
    def lda(cls, topics: int = 2, *, alpha: float = 1.0, beta: float = 0.1) -> Self:
        """Return plain LDA's priors. Flow, if there is any, only tells afterwards which topics are the objects."""
        return replace(cls.symmetric(topics, 1, alpha=alpha, beta=beta), uses_flow=False)

    @classmethod
    def anchored(
        cls,
        scene_topics: int = 6,
        object_topics: int = 2,
        components: int = 4,
        *,
        alpha: float = 1.0,
        beta: float = 0.1,
        scene_variance: float = 0.25,
    ) -> Self:
        """Return priors that pin component 0 to the scene's motion. Scene topics use it, and object topics the rest.

        Flow must have the camera's motion taken out, and be in pixels per 1/25 s at 240 lines.
        `scene_variance` is the flow noise, in those units squared.
        """
        if components < 2:
            raise ValueError("anchored priors need at least 2 components")
        is_object = np.arange(scene_topics + object_topics) >= scene_topics
        is_anchor = np.arange(components) == 0
        gamma = np.ones((len(is_object), components))
        gamma[np.ix_(~is_object, is_anchor)] = _PINNED
        gamma[np.ix_(is_object, ~is_anchor)] = _PINNED / (components - 1)
        # The anchor's mean and variance are as good as fixed. The other components may lie anywhere.
        nu0 = np.where(is_anchor, _PINNED / 10, _FREE_NU0)
        variance = np.where(is_anchor, scene_variance, _FREE_VARIANCE)
        return cls(
            alpha=np.full(len(is_object), alpha, float),
            beta=beta,
            gamma=gamma,
            mu0=np.zeros((components, 2)),
            kappa0=np.where(is_anchor, _PINNED, _FREE_KAPPA0),
            nu0=nu0,
            lambda0=(nu0 * variance)[:, None, None] * np.eye(2),
            is_object=is_object,
        )
