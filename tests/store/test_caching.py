"""The cache of what was read from files."""

from flobject_scale.store.caching import file_cache


def test_the_last_few_values_are_kept_however_large():
    cache = file_cache(100, len)
    for key in range(6):
        cache[key] = bytes(1000)
    assert sorted(cache) == [2, 3, 4, 5]
