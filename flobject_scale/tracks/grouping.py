"""Giving each track one group."""

from flobject_scale.stages.work import Work


def group_tracks(work: Work) -> None:
    """Put the tracks that have no group into one, and make them ready for the index of objects."""
