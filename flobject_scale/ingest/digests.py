"""The names of `store.digests`, for the modules that still import them from here."""

from flobject_scale.store.digests import *  # noqa: F403
