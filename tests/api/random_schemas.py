"""Seeded JSON schemas that mix every kind of keyword, in ways that do and do not make sense."""

import random

NAMES = ["a", "name", "n1", "décembre", 'q"uote', "two words", "水"]
VALUES = [
    None,
    True,
    0,
    -3,
    7,
    2.5,
    1e-9,
    12345678901234567891,
    "",
    "a",
    "décembre",
    "C:\\x\n",
    "🙂",
    [1],
    {"a": None},
]
BOUNDS = [-1e6, -10, -1.5, 0, 1e-9, 1e-8, 0.1, 1, 3, 99.99, 100, 2**53]
PATTERNS = [
    r"^C:\\[A-Z][a-z]{3}$", r"\d{2}", r"^(ab|c)+$", r"^[^a-y]*$", r"^\w+@\w+\.org$", r"é|水", r'^"\s?\S$',
    r"^.{1,3}$", r"x$", r"^\D\W$", r"^(?!a)[a-c]{2}$", r"(a)\1",
]  # fmt: skip
FORMATS = ["date", "date-time", "time", "email", "uuid", "ipv4", "uri", "unheard-of"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]


def random_schema(seed):
    rng = random.Random(seed)

    def several(pool):
        return rng.sample(pool, rng.randint(1, 3))

    def schema(depth, may_refer=True):
        if depth < 3 and rng.random() < 0.04:
            return rng.random() < 0.7

        def inner():
            return schema(depth - 1, may_refer)

        def branches():
            return [inner() for _ in range(rng.randint(1, 3))]

        def sizes(what):
            return {f"min{what}": lambda: rng.randint(0, 2), f"max{what}": lambda: rng.randint(1, 12)}

        numbers = dict.fromkeys(
            ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], lambda: rng.choice(BOUNDS)
        )
        numbers["multipleOf"] = lambda: rng.choice([1, 3, 10, 7, 2, 0.5])
        by_type = {
            "integer": numbers,
            "number": numbers,
            "string": sizes("Length")
            | {"pattern": lambda: rng.choice(PATTERNS), "format": lambda: rng.choice(FORMATS)},
            "array": sizes("Items") | {"items": inner, "prefixItems": branches},
            "object": sizes("Properties")
            | {
                "properties": lambda: {name: inner() for name in several(NAMES)},
                "required": lambda: several(NAMES),
                "additionalProperties": lambda: rng.choice([False, inner()]),
                "patternProperties": lambda: {rng.choice(["^n", "a", r"\d$"]): inner()},
                "propertyNames": lambda: {"maxLength": 9},
            },
        }
        rare = {"enum": lambda: several(VALUES), "const": lambda: rng.choice(VALUES)}
        rare |= dict.fromkeys(["anyOf", "oneOf", "allOf"], branches) if depth > 0 else {}
        rare |= {"$ref": lambda: "#/$defs/shared"} if may_refer else {}
        kind = rng.choice(TYPES + TYPES[2:] if depth > 0 else TYPES[:5])
        made = {keyword: make() for keyword, make in by_type.get(kind, {}).items() if rng.random() < 0.4}
        extras = {keyword: make() for keyword, make in rare.items() if rng.random() < 0.06}
        if not extras or rng.random() < 0.3:
            made["type"] = kind if rng.random() < 0.85 else sorted({kind, *several(TYPES)})
        return made | extras

    return schema(3) | {"$defs": {"shared": schema(1, may_refer=False)}}
