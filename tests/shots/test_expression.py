"""The language of `--where`, on a table of four rows."""

import pyarrow as pa
import pytest

from flobject_scale.errors import UsageError
from flobject_scale.names import MAX_EXPRESSION_LENGTH
from flobject_scale.shots.expression import Expression, normalised

ROWS = pa.table(
    {
        "size": pa.array([0, 2, 5, 9], pa.int32()),
        "score": [0.5, 1.5, float("nan"), None],
        "tag": ["cat", "dog", "cattle", None],
        "is_day": [True, False, True, None],
        "vector": pa.array([[1, 2], [3, 4], [5, 6], None], pa.list_(pa.float32())),
        "flags": [["static", "black"], [], ["title"], None],
        "unset": pa.nulls(4),
    }
)


def verdicts(text):
    """Return a letter for each row: y if it passes, n if it does not, and ? if the expression cannot decide."""
    expression = Expression(text, dict(zip(ROWS.schema.names, ROWS.schema.types, strict=True)))
    return "".join({True: "y", False: "n", None: "?"}[verdict] for verdict in expression.evaluate(ROWS).to_pylist())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" size > 2 ", "nnyy"),
        ("0 < size <= 5", "nyyn"),
        ("size / 2 == 2.5", "nnyn"),
        ("-size * 2 + 1 > -4 - 1", "yynn"),
        ("1 / size > 1", "ynnn"),
        ("size / size == 1", "?yyy"),
        ("size not in (2, 9)", "ynyn"),
        ("score > 1", "ny??"),
        ("not score > 1", "yn??"),
        ("score is None or score > 1", "nyyy"),
        ("score is not None and score > 1", "nynn"),
        ("size < 9 and score > 1", "ny?n"),
        ("tag == 'cat'", "ynn?"),
        ("tag in ['cat', 'dog']", "yyn?"),
        ("'cat' in tag", "yny?"),
        ("is_day", "yny?"),
        ("is_day == False", "nyn?"),
        ("vector[1] > 3", "nyy?"),
        ("vector is None", "nnny"),
        ("'black' not in flags", "nyy?"),
        ("unset > 1 or unset == 'a' or unset or unset[0] == 1 or 'a' in unset", "????"),
    ],
)
def test_an_expression_decides_the_rows_that_it_can(text, expected):
    assert verdicts(text) == expected


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "cannot read"),
        ("size = 2 AND is_day", "cannot read"),
        ("size > 1\0", "cannot read"),
        ("colour > 1", r"no column `colour`.*size, score \(number\); tag \(text\)"),
        ("tag > 1", "`tag` is a text, where a number is needed.*The columns are"),
        ("size", "`size` is a number, where a flag is needed"),
        ("is_day + 1 > 1", "`is_day` is a flag"),
        ("vector == vector", "`vector` is a vector"),
        ("vector[2] > 1", "has 2 numbers"),
        ("'dull' in flags", "no flag 'dull'"),
        ("size in tag", "write `in` as in"),
        ("score is 1", "only for `is None`"),
        ("score == None", "cannot have `None`"),
        ("1 < 2", "names no column"),
        ("size > " + "9" * 400, "too large"),
        (r"tag == '\ud800'", "not Unicode"),
        ("-" * 990 + "size > 1", "too deeply"),
        ("size > 1" + " " * MAX_EXPRESSION_LENGTH, "may have 1,000 characters"),
        (["size > 1"], "one expression"),
        ("open('notes.txt')", "cannot have `open"),
        ("tag.upper == 'A'", "cannot have `tag.upper`"),
        ("size ** 9 > 1", "cannot have `size"),
        ("[size for size in tag]", "cannot have"),
        ("f'{tag}' == 'a'", "cannot have"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_a_wrong_expression_is_refused(text, words):
    with pytest.raises(UsageError, match=words):
        verdicts(text)


def test_spelling_does_not_make_another_expression():
    assert normalised('(size>1) and tag=="cat"') == normalised("size > 1 and tag == 'cat'")
