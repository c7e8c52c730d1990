"""What a function's code shows before it runs: the names that it uses, and what it may change."""

import dis
from functools import lru_cache
from itertools import pairwise
from types import CodeType
from typing import NamedTuple

_Instructions = list[dis.Instruction]

_SUBSCRIPT_STORES = {"STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"}
_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME")
_STATEMENTS = {"IMPORT_NAME": "has an import statement", "MATCH_CLASS": "matches a class"}
_BACK_DOORS = {"__dict__", "__setattr__", "__delattr__", "__globals__"}
_BACK_DOORS |= {"_forward_hooks", "_forward_pre_hooks", "_backward_hooks"}
# On a list, a set or a builtin, these run with no event that the watcher could see.
_BACK_DOORS |= {f"__{name}__" for name in ("call", "setitem", "delitem", "iadd", "imul", "isub")}
_BACK_DOORS |= {"__ior__", "__iand__", "__ixor__"}


class Summary(NamedTuple):
    names: tuple[str, ...]  # with its strings, which `getattr` may take as names
    globals: frozenset[str]
    obstacle: str | None
    line: int | None  # of the obstacle
    assigned_to_self: str | None  # an attribute of its first argument that it may assign
    stores_items: bool
    is_augmented: bool  # It has a `+=` or the like, which may extend a list.
    may_test_number_types: bool  # by `type(size) is int`, which no stand-in passes


@lru_cache(4096)
def summarize(code: CodeType) -> Summary:
    instructions = list(dis.get_instructions(code))
    operations = [instruction.opname for instruction in instructions]
    strings = (x for x in code.co_consts if isinstance(x, str) and x.isidentifier())
    signs = [x.argrepr for x in instructions if x.opname == "BINARY_OP"]
    used_globals = frozenset(x.argval for x in instructions if x.opname in _GLOBAL_LOADS)
    own = _stores_to_self(code, instructions)
    obstacle, culprit = _obstacle(code, [x for x in instructions if x not in own], operations)
    lines = [line for start, _, line in code.co_lines() if culprit and start <= culprit.offset]
    return Summary(
        (*code.co_names, *strings),
        used_globals,
        obstacle or _hidden_call(code, instructions, used_globals),
        next(filter(None, reversed(lines)), None),
        own[0].argval if own else None,
        not _SUBSCRIPT_STORES.isdisjoint(operations),
        any(x.startswith("INPLACE_") or x.endswith("=") for x in operations + signs),
        "type" in used_globals and not used_globals.isdisjoint(["int", "float"]),
    )


def _stores_to_self(code: CodeType, instructions: _Instructions) -> _Instructions:
    def variables(instruction: dis.Instruction) -> tuple[object, ...]:
        """From Python 3.13 on, one instruction may load or store two."""
        if not ("FAST" in instruction.opname or "DEREF" in instruction.opname):
            return ()
        return instruction.argval if type(instruction.argval) is tuple else (instruction.argval,)

    first = code.co_varnames[: min(code.co_argcount, 1)]
    if not first or any(x.opname[:4] != "LOAD" and first[0] in variables(x) for x in instructions):
        return []
    on_self = (x for load, x in pairwise(instructions) if variables(load)[-1:] == first)
    return [x for x in on_self if x.opname == "STORE_ATTR" and not x.is_jump_target]


def _obstacle(
    code: CodeType, instructions: _Instructions, operations: list[str]
) -> tuple[str | None, dis.Instruction | None]:
    """Python has no event before these statements, so one in any branch of the function counts."""
    # From Python 3.11 on, `with` has a handler too.
    handlers = operations.count("PUSH_EXC_INFO") - operations.count("WITH_EXCEPT_START")
    for instruction in instructions:
        name, (verb, _, place) = instruction.argval, instruction.opname.partition("_")
        is_free = place == "DEREF" and name in code.co_freevars
        if verb in ("STORE", "DELETE") and (place in ("GLOBAL", "ATTR") or is_free):
            return f"may assign {name}", instruction
        if instruction.opname == ("PUSH_EXC_INFO" if handlers > 0 else "SETUP_FINALLY"):
            return "has a try statement", instruction
        if instruction.opname in _STATEMENTS:
            return _STATEMENTS[instruction.opname], instruction
        if instruction.opcode in dis.hasname and name in _BACK_DOORS:
            return f"uses {name}", instruction
    return None, None


def _hidden_call(code: CodeType, instructions: _Instructions, used: frozenset[str]) -> str | None:
    """Some harmless builtins have a form that calls a function, as `map` does."""
    has_key = any(type(x) is tuple and "key" in x for x in code.co_consts)
    if has_key and ("sort" in code.co_names or used & {"sorted", "min", "max"}):
        return "may call a key function unseen"
    has_pair = any(x.opname in ("CALL", "CALL_FUNCTION") and x.arg == 2 for x in instructions)
    return "may give iter a function" if has_pair and "iter" in used else None
