"""From pictures to words and vectors. Importing this package registers the built-in encoders."""

from flobject_scale.encoders import builtin as builtin
from flobject_scale.encoders import text as text
