"""What a schema allows is enforced exactly, or refused by name. Under a grammar the scripted Service picks
allowed tokens at random, and jsonschema judges the replies."""

import datetime
import decimal
import enum
import ipaddress
import json
import pathlib
import re
import uuid
from collections import Counter
from typing import Any, Literal

import jsonschema
import pytest
from pydantic import AnyUrl, BaseModel, Field, TypeAdapter

from tests.api.random_schemas import BOUNDS, VALUES, random_schema
from tests.api.scripted import with_schema

INNER = {"type": "object", "properties": {"c": {"$ref": "#/$defs/c", "enum": ["blue"]}}, "required": ["c"]}
TRICKY = [
    {"type": "string", "pattern": r"^C:\\[A-Z][a-z]{3}$"},
    {"type": "number", "minimum": 1e-9, "maximum": 1e-8},
    {"const": 12345678901234567891},
    {"type": "integer", "anyOf": [{"enum": ["a", "b"]}, {"const": 3}]},
    {"$defs": {"c": {"enum": ["red", "blue"]}}} | INNER,
    {
        "type": "object",
        "patternProperties": {"^n": {"type": "integer"}},
        "required": ["name"],
        "maxProperties": 1,
    },
    {"enum": ["décembre"]},
    {"allOf": [{"type": "string"}, {"type": "string", "maxLength": 2}]},
    {"anyOf": [{"type": "integer"}], "minimum": 3},
]
SAFE_INTEGERS = {"minimum": -(2**53) + 1, "maximum": 2**53 - 1}
FROM_ZOD = [
    {"$schema": "https://json-schema.org/draft/2020-12/schema", "type": "integer"} | SAFE_INTEGERS,
    {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "number"}},
    {"anyOf": [{"not": {}}, {"type": "string"}]},
    {
        "type": "string",
        "format": "email",
        "pattern": r"^(?!\.)(?!.*\.\.)[\w'+.-]*[\w+-]@([A-Za-z0-9][A-Za-z0-9-]*\.)+[A-Za-z]{2,}$",
    },
]


class Colour(enum.Enum):
    RED = "red"


class Tree(BaseModel):
    size: float = Field(gt=0)
    below: list["Tree"] = Field(default=[], max_length=1)


PYTHON_TYPES = [
    Tree, Colour, dict[str, int], dict[str, Any], tuple[int, str], int | str | None, Literal[1, "a"], bytes,
    uuid.UUID, decimal.Decimal, datetime.timedelta, ipaddress.IPv4Address, pathlib.Path, AnyUrl,
]  # fmt: skip


def ask(server, schema, **more):
    return server.complete(response_format=with_schema(schema), seed=1, max_tokens=3000, **more)


def validator_of(schema):
    return jsonschema.Draft202012Validator(
        schema, format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER
    )


def valid_replies(response, schema):
    assert response.status_code == 200, response.text
    validator = validator_of(schema)
    texts = [choice["text"] for choice in response.json()["choices"] if choice["finish_reason"] == "stop"]
    for text in texts:
        assert validator.is_valid(json.loads(text)), (schema, text)
    return len(texts)


@pytest.mark.parametrize("schema", TRICKY + FROM_ZOD, ids=range(len(TRICKY + FROM_ZOD)))
def test_replies_fit_schemas_that_are_easy_to_get_wrong(server, schema):
    assert valid_replies(ask(server, schema, n=20), schema) == 20


@pytest.mark.parametrize("kind", PYTHON_TYPES, ids=range(len(PYTHON_TYPES)))
def test_what_pydantic_writes_is_accepted(server, kind):
    schema = TypeAdapter(kind).json_schema()
    assert valid_replies(ask(server, schema, n=8), schema) == 8


def test_a_thousand_generated_schemas(server):
    counts = Counter()
    for seed in range(1000):
        schema = random_schema(seed)
        response = ask(server, schema, n=4)
        if response.status_code == 200:
            counts["valid replies"] += valid_replies(response, schema)
            counts["accepted"] += 1
            continue
        message = response.json()["error"]["message"]
        named = re.search("the keyword '(.+?)'|no value fits", message)
        assert response.status_code == 400 and named, (schema, message)
        if not named[1] and "format" not in str(schema):  # jsonschema checks few formats.
            assert not any(map(validator_of(schema).is_valid, VALUES + BOUNDS + [[], {}, "ab"])), schema
        counts[named[1] or "no value fits"] += 1
    print(dict(counts))
    assert counts["accepted"] > 600 and counts["valid replies"] > 3.9 * counts["accepted"]


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "string", "pattern": "b+"}, "abbc"),
        ({"type": "string", "maxLength": 3}, 'é"🙂'),
        ({"type": "object", "properties": {"a": {"type": "integer"}}}, {"a": 1, "other": [True]}),
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 1}, 0.123456789012),
        ({"type": "integer"}, 10**30),
        ({"minimum": 3}, "not a number"),
        ({"type": "array", "prefixItems": [{"type": "null"}]}, [None, "more"]),
        (
            {"type": "object", "properties": {"Größe": {"enum": ["groß"]}}, "required": ["Größe"]},
            {"Größe": "groß"},
        ),
        ({"anyOf": [{"not": {}}, {"enum": ["low", "high"]}]}, "high"),
        ({"type": "string", "pattern": r"\S"}, "The upper weir"),
    ],
    ids=range(10),
)
def test_a_value_that_fits_can_be_written(server, schema, value):
    server.script(reply=json.dumps(value, ensure_ascii=False))
    assert json.loads(ask(server, schema).json()["choices"][0]["text"]) == value
