"""Seeded schemas of tools, each with arguments that are valid for it and come in any order."""

import json
import random

NAMES = ["path", "file_path", "n", "n1", "dry-run", "item", "décembre", "two words", "水", "type", "a.b"]
PROSE = [
    "src",
    "rm -rf 'old drafts'",
    'She said "go".',
    "C:\\new\\table",
    "line one\n  line two\n",
    "\n\tindented",
    "  padded  ",
    "水车 🙂 é",
    "<b>if a < b && c > d</b>",
    '{"unfinished": "string',
    "[1, 2",
    "f(x=1), g()",
    "nullable",
    "2 apples",
    '"quoted"',
]
# Bare text cannot tell these from other types, so they are used only where the schema allows nothing else.
LOOKALIKES = ["", "5", "-1.5e3", "007", "true", "null", "None", "False", "[1, 2]", '{"a": 1}', "[]"]
SCALARS = {
    "null": [None],
    "boolean": [True, False],
    "integer": [0, 7, -3, 12345678901234567891],
    "number": [2.5, -0.125, 1e-09, 3],
}
TYPES = ["string", "string", *SCALARS, "array", "object"]


class Generator:
    """Its methods give a schema and a value that fits it.

    With `nests`, values suit a format whose arrays and objects are tags too, and which cannot write a null.
    """

    def __init__(self, seed, nests):
        self.rng = random.Random(seed)
        self.nests = nests
        self.definitions = {}

    def of_type(self, kind, depth, is_only_type):
        rng = self.rng
        if kind == "string":
            return {"type": kind}, rng.choice(PROSE + LOOKALIKES * is_only_type)
        if kind == "array":
            pairs = [self.value(depth - 1) for _ in range(rng.randint(not is_only_type, 3))]
            if len(pairs) == 1:
                return {"type": kind, "items": pairs[0][0]}, [pairs[0][1]] * rng.randint(1, 2)
            schemas = [schema for schema, _ in pairs]
            described = {"prefixItems": schemas} if schemas else {}
            return {"type": kind, "items": {"type": "integer"}} | described, [value for _, value in pairs]
        if kind == "object":
            return self.object(depth - 1, least=not is_only_type)
        return {"type": kind}, rng.choice(SCALARS[kind])

    def value(self, depth):
        rng = self.rng
        kinds = TYPES[: None if depth > 0 else -2]
        kind = rng.choice([one for one in kinds if one != "null" or not self.nests])
        others = sorted({rng.choice(TYPES[:-2]) for _ in range(2)} - {kind})
        form = rng.choice(["plain", "plain", "plain", "types", "anyOf", "enum", "$ref", "anything"])
        if self.nests and form == "anything" and kind in ("array", "object"):
            form = "plain"
        schema, value = self.of_type(kind, depth, form in ("plain", "$ref"))
        if form == "types":
            schema["type"] = [*others, kind]
        elif form == "anyOf":
            schema = {"anyOf": [*({"type": other} for other in others), schema]}
        elif form == "enum" and kind in ("string", "boolean", "null"):
            schema = {"enum": ["other", 1, value]}
        elif form == "$ref":
            name = f"d{len(self.definitions)}"
            self.definitions[name] = schema
            schema = {"$ref": f"#/$defs/{name}"}
        elif form == "anything" and kind not in ("array", "object"):
            schema = {}
        return schema | {"description": "A value."}, value

    def object(self, depth, least=0):
        rng = self.rng
        pairs = {name: self.value(depth) for name in rng.sample(NAMES, rng.randint(least, 5))}
        written = rng.sample(list(pairs), rng.randint(least, len(pairs)))
        schema = {
            "type": "object",
            "properties": {name: pair[0] for name, pair in pairs.items()},
            "required": [name for name in pairs if name in written and rng.random() < 0.5],
        }
        members = [(name, pairs[name][1]) for name in written]
        if keyword := rng.choice([None, None, None, "additionalProperties", "patternProperties"]):
            inner, value = self.value(depth)
            schema[keyword] = inner if keyword == "additionalProperties" else {"^x_": inner}
            members.insert(rng.randint(0, len(members)), ("x_more", value))
        return schema, dict(members)


def random_call(seed, nests=False):
    generator = Generator(seed, nests)
    schema, arguments = generator.object(2)
    if generator.rng.random() < 0.15:  # Nothing then stands at the top but a reference or a branch.
        generator.definitions["all"] = schema
        reference = {"$ref": "#/$defs/all"}
        schema = generator.rng.choice([reference, {"allOf": [reference]}, {"anyOf": [reference]}])
        schema |= {"type": "object", "properties": {}}
    return schema | {"$defs": generator.definitions}, json.loads(json.dumps(arguments))
