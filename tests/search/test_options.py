import inspect
from dataclasses import fields

from flobject_scale.api.store import Store
from flobject_scale.arguments import SearchOptions


def test_python_takes_every_declared_search_option_with_its_default():
    """`Store.search` spells the options out for editors, and the other faces pass it all that are declared."""
    declared = {option.name: option.default for option in fields(SearchOptions)}
    parameters = inspect.signature(Store.search).parameters
    assert {name: parameters[name].default for name in declared} == declared
