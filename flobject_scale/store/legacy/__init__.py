"""Conversions from what earlier releases stored to what the rest of the code expects.

`format1` upgrades the log and the catalogue. The other modules convert as they read, and change no file: `records` for
settings and notes in the log, `rows` for tables, `indexes` for search indexes, `detectors` for detectors, and
`extraction` for what older extractors did not record about shots and sources.
"""
