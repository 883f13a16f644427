"""A clang-tidy check for a fault of GCC 12 to 15.

If an aggregate is nested in another's braces, whether written out or omitted, and a later initializer there
throws, GCC may destroy the inner one's members twice. Name the inner type, or assign the members one by one.
"""

import json

MOST_MEMBERS = 24


def query() -> str:
    def with_field(record: str) -> str:
        return (
            f"cxxRecordDecl(has(fieldDecl(hasType(hasCanonicalType(recordType(hasDeclaration({record})))))))"
        )

    definitions = {
        "resource": "cxxRecordDecl(hasMethod(cxxDestructorDecl(unless(isImplicit()))))",
        "owner": f"cxxRecordDecl(anyOf({with_field('resource')}, {with_field(with_field('resource'))}))",
        "nested": "ignoringImplicit(initListExpr(hasType(hasCanonicalType(hasDeclaration(owner)))))",
        # The standard library throws only when memory runs out, which ends the program anyway.
        "harmless": 'functionDecl(anyOf(isNoThrow(), hasAncestor(namespaceDecl(hasName("::std")))))',
        "call": "callExpr(unless(callee(harmless)))",
        "throws": "expr(unless(lambdaExpr()), anyOf(call, hasDescendant(call)))",
        f"from{MOST_MEMBERS}": f"initListExpr(hasInit({MOST_MEMBERS}, throws))",
    }
    for i in range(MOST_MEMBERS - 1, 0, -1):
        definitions[f"from{i}"] = f"initListExpr(anyOf(hasInit({i}, throws), from{i + 1}))"
    faults = ", ".join(f"allOf(hasInit({i}, nested), from{i + 1})" for i in range(MOST_MEMBERS))
    lines = [f"let {name} {matcher}" for name, matcher in definitions.items()]
    return "\n".join([*lines, f'match initListExpr(anyOf({faults})).bind("outer")'])


def clang_tidy_flags() -> list[str]:
    message = (
        "GCC may destroy a nested aggregate twice if a later initializer throws; see scripts/nested_braces.py"
    )
    check = {
        "Name": "nested-braces",
        "Query": query(),
        "Diagnostic": [{"BindName": "outer", "Message": message, "Level": "Warning"}],
    }
    config = {"InheritParentConfig": True, "Checks": "custom-*", "CustomChecks": [check]}
    return ["--experimental-custom-checks", f"--config={json.dumps(config)}"]
