"""Readers for annotation files. All of them give `Annotation`s, in the pixels that the annotator saw."""
