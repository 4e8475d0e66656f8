"""Schemas at their edges: what is written is valid, and what is valid and wanted is written."""

import datetime
import enum
import json
import random
import uuid
from decimal import Decimal
from pathlib import Path
from typing import Annotated

import pydantic
import pytest

from redraft import RedraftError
from redraft.runtime.constraints.schemas import enforce
from tests.support.walks import check_valid, start, steered

BIG, INTEGER, STRING = 1234567890123456789, {"type": "integer"}, {"type": "string"}


def record(**properties):
    return {"type": "object", "properties": properties}


# A schema, texts that it must let through, and texts that a model is steered to in vain.
EDGES = [
    (
        record(town=STRING),
        [r'{"town": "M\u00fcnster"}', r'{"town": "\ud83d\ude00"}'],
        [r'{"town": "\ud83d"}'],
    ),
    (
        record(a=INTEGER),
        ['{"a": 1, "b": {"b": 2}, "c": [{"b": 1}, {"b": 1}]}'],
        [r'{"\u0061": "x"}', '{"b": 1, "b": 2}'],
    ),
    (
        record(**{'q"\n': INTEGER}),
        [r'{"q\"\n": 1}'],
        [r'{"q\"\u000a": "x"}', r'{"q\u0022\n": "x"}'],
    ),
    (
        {"type": "object", "minProperties": 2},
        ['{"a": "a", "ab": 1}'],
        ['{"a": 1, "a": 1}', '{"": 1, "": 1}'],
    ),
    (
        {"type": "object", "patternProperties": {"^a": INTEGER}},
        ['{"ab": 1}'],
        [r'{"a\u00fc": "x"}'],
    ),
    ({"enum": [BIG]}, [str(BIG)], ["1234567890123456768", str(BIG + 1)]),
    ({"const": -BIG, "type": "integer"}, [str(-BIG)], [str(-BIG + 1)]),
    ({"enum": [BIG, BIG + 2, 7, "a"]}, [str(BIG), str(BIG + 2), "7"], [str(BIG + 1)]),
    (INTEGER | {"minimum": BIG, "maximum": BIG}, [str(BIG)], [str(BIG - 1)]),
    (
        INTEGER | {"exclusiveMinimum": BIG, "maximum": BIG + 2},
        [str(BIG + 1)],
        [str(BIG), str(BIG + 3)],
    ),
    (INTEGER | {"minimum": BIG}, [str(BIG + 1000)], [str(BIG - 1), "1234567890123456768"]),
    (INTEGER | {"maximum": 2**53 + 3}, [str(2**53)], [str(2**53 + 4)]),
    (INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1}, [str(BIG), "-5"], [str(2**63)]),
    (INTEGER | {"minimum": 0, "maximum": 2**64 - 1}, [str(BIG)], [str(2**64), "-1"]),
    ({"type": "number", "minimum": -3.4e38, "maximum": 3.4e38}, ["-1.5"], ["4e38"]),
    (INTEGER | {"maximum": 10**400}, [str(BIG), "-5"], []),
    ({"type": "number", "minimum": -1e308, "exclusiveMinimum": 0}, ["0.5", "7"], ["-5", "0"]),
    ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, ["0.5"], ["0.0", "-0", "0.51"]),
    (
        {"allOf": [{"type": "number", "minimum": -1.25}, {"exclusiveMaximum": -1}]},
        ["-1.01"],
        ["-1"],
    ),
    ({"type": "number", "minimum": 0, "exclusiveMaximum": 1}, ["0.9", "0.99", "0"], ["1", "1.0"]),
    (
        {"type": "number", "exclusiveMinimum": -0.125, "maximum": 0.75},
        ["0.7", "-0.12", "0.75"],
        ["0.76", "-0.125"],
    ),
    (
        STRING | {"pattern": "^[^<]+$", "maxLength": 3},
        [r'"Z\u00fcr"', r'"\ud83d\ude00\n"'],
        [r'"\u003c"', r'"\ud83d"', r'"\u00fcabc"'],
    ),
    (
        record(a={"const": BIG}, b={"const": BIG + 1}, c=INTEGER),
        [json.dumps({"a": BIG, "b": BIG + 1, "c": BIG + 2})],
        [json.dumps({"a": BIG + 1})],
    ),
    (
        record(a={"$id": "http://x/b", "$ref": "#/n", "n": {"const": BIG}}),
        [json.dumps({"a": BIG})],
        ['{"a": 1234567890123456768}'],
    ),
    ({"type": "object", "propertyNames": {"format": "date"}}, ['{"2024-02-29": 1}'], []),
    ({"type": "number", "multipleOf": 0.01}, ["1.25"], ["1.255"]),
    (STRING | {"minLength": 2, "maxLength": 2}, [r'"\u00fca"'], [r'"\ud83d\ude00"', '"abc"']),
    (
        STRING | {"format": "date"},
        ['"2024-02-29"', '"2000-02-29"', '"2023-12-29"'],
        ['"2023-02-29"', '"1900-02-29"', '"0000-01-01"'],
    ),
    ({"type": "array", "prefixItems": [INTEGER], "items": False}, ["[1]"], ["[1, 2]"]),
    ({"anyOf": [{"not": {}}, INTEGER]}, ["1"], ['"a"']),
    (
        {"type": "object", "propertyNames": {"enum": ["a"]}, "additionalProperties": INTEGER},
        ['{"a": 1}'],
        ['{"b": 1}', '{"a": ""}'],
    ),
    ({"type": "object", "propertyNames": {"maxLength": 1}}, ['{"a": 1}'], ['{"ab": 1}']),
    (
        INTEGER | {"version": "2", "self": {"not": 1}, "readonly": True, "nullable": True},
        ["1"],
        ["null"],
    ),
    (INTEGER | {"$schema": "http://example.com/self-describing", "format": "int64"}, ["1"], []),
    (
        {"type": "array", "uniqueItems": False, "$defs": {"unused": {"contains": {}}}},
        ["[1, 1]"],
        [],
    ),
    (record(**{f"key{i}": INTEGER for i in range(500)}), ['{"key3": 1, "key499": 2}'], []),
]


@pytest.mark.parametrize(("schema", "valid", "invalid"), EDGES, ids=lambda x: str(x)[:40])
def test_edges(schema, valid, invalid):
    root, rng = start(json_schema=schema), random.Random(0)
    for wanted in valid:
        assert steered(root, wanted, rng, stops=True) == wanted
    for wanted in [*valid, *invalid, ""] * 6:
        if (text := steered(root, wanted, rng)) is not None:
            check_valid(text, schema)


@pytest.mark.parametrize("seed", range(12))
def test_random_bounds_hold_at_their_edges(seed):
    rng = random.Random(seed)
    size = rng.choice([1, 10**3, 2**53, 10**17])
    low, high = sorted(
        Decimal(rng.randint(-9 * size, 9 * size)) / rng.choice([1, 1, 8]) for _ in "ab"
    )
    low, high = (int(x) if size > 1000 else float(x) for x in (low, high + 2))
    schema = {"type": rng.choice(["integer", "number"])}
    schema[rng.choice(["minimum", "exclusiveMinimum"])] = low
    schema[rng.choice(["maximum", "exclusiveMaximum"])] = high
    root = start(json_schema=schema)
    near = [
        Decimal(str(x)) + Decimal(d)
        for x in (low, high)
        for d in ("0", "0.00", "1", "-1", "0.001", "-0.001")
    ]
    texts = [steered(root, f"{value:f}", rng) for value in near * 2]
    assert any(texts)
    for text in filter(None, texts):
        check_valid(text, schema)


def test_large_constants_that_begin_alike_under_one_key_are_refused():
    with pytest.raises(RedraftError, match="properties.* has an integer beyond"):
        start(json_schema=record(a={"const": BIG}, b=record(a={"const": BIG + 1})))


class Colour(enum.Enum):
    RED = "red"


class Everyday(pydantic.BaseModel):
    path: Path
    id: pydantic.UUID4
    blob: bytes
    when: datetime.datetime
    count: Annotated[int, pydantic.Field(ge=-(2**63), le=2**63 - 1)]
    by_name: dict[str, int]
    by_colour: dict[Colour, int]
    by_id: dict[uuid.UUID, int]
    by_code: dict[Annotated[str, pydantic.Field(max_length=2)], int]
    pair: tuple[int, str]
    secret: pydantic.SecretStr
    link: pydantic.HttpUrl | None


def test_what_pydantic_writes_for_everyday_types():
    id_ = "12345678-1234-4234-8234-123456789012"
    values = {"path": "/a", "id": id_, "blob": "ab", "when": "2024-02-29T23:59:59Z", "count": BIG}
    values |= {
        "by_name": {"a": 1},
        "by_colour": {"red": 1},
        "by_id": {id_: 1},
        "by_code": {"ab": 1},
    }
    wanted = json.dumps(values | {"pair": [1, "a"], "secret": "s", "link": "https://a.b/c"})
    root = start(json_schema=Everyday.model_json_schema())
    assert steered(root, wanted, random.Random(0), most=500) == wanted
    Everyday.model_validate_json(wanted)


def test_a_key_of_a_fixed_length_is_turned_aside_before_it_repeats():
    root = start(json_schema={"type": "object", "propertyNames": {"pattern": "^[a-z]{2}$"}})
    for seed in range(5):
        text = steered(root, '{"ab": 1, "ab": 2}', random.Random(seed), most=400)
        assert text.startswith('{"ab": 1, "a') and not text.startswith('{"ab": 1, "ab')


def test_a_rewrite_does_not_multiply_a_schemas_size():
    schema = INTEGER
    for _ in range(20):
        schema = {
            "type": "object",
            "propertyNames": {"enum": ["a", "b"]},
            "additionalProperties": schema,
        }
    assert len(json.dumps(enforce(schema).schema)) < 3 * len(json.dumps(schema))
