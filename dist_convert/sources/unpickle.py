"""Reads a pickle as plain data. Nothing in it is imported or called: calls come back as `Call` records."""

import pickletools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import IO, Any

MAX_STEPS = 5_000_000
_LITERALS = {
    "INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "FLOAT", "BINFLOAT", "STRING", "BINSTRING",
    "SHORT_BINSTRING", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINBYTES", "SHORT_BINBYTES", "NONE",
}  # fmt: skip


@dataclass(frozen=True, eq=False)
class Global:
    name: str


@dataclass(frozen=True, eq=False, repr=False)
class Call:
    name: str
    arguments: tuple[Any, ...]


def _set_items(target: dict[Any, Any], items: list[Any]) -> None:
    if not isinstance(target, dict) or not all(isinstance(key, str | int) for key in items[::2]):
        raise ValueError("a dictionary has keys that are not text")
    target.update(zip(items[::2], items[1::2], strict=True))


def read_pickle(file: IO[bytes], allowed: Iterable[str]) -> Any:
    """Raises ValueError for anything malformed, and for any global name outside `allowed`."""
    try:
        return _interpret(file, {*allowed, "collections.OrderedDict"})
    except (IndexError, KeyError, AttributeError, TypeError, OverflowError):
        raise ValueError("its pickle is malformed") from None


def _interpret(file: IO[bytes], allowed: set[str]) -> Any:
    stack: list[Any] = []
    outer: list[list[Any]] = []
    memo: dict[Any, Any] = {}
    argument: Any
    for step, (opcode, argument, _) in enumerate(pickletools.genops(file)):
        if step > MAX_STEPS:
            raise ValueError(f"its pickle has more than the limit of {MAX_STEPS:,} steps")
        match opcode.name:
            case name if name in _LITERALS:
                stack.append(argument)
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "NEWTRUE" | "NEWFALSE":
                stack.append(opcode.name == "NEWTRUE")
            case "EMPTY_DICT":
                stack.append({})
            case "EMPTY_LIST":
                stack.append([])
            case "EMPTY_TUPLE":
                stack.append(())
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple([stack.pop() for _ in range(int(opcode.name[-1]))][::-1]))
            case "MARK":
                outer.append(stack)
                stack = []
            case "TUPLE":
                items, stack = stack, outer.pop()
                stack.append(tuple(items))
            case "APPENDS" | "APPEND":
                items, stack = (stack, outer.pop()) if opcode.name == "APPENDS" else ([stack.pop()], stack)
                stack[-1].extend(items)
            case "SETITEMS" | "SETITEM":
                items, stack = (
                    (stack, outer.pop()) if opcode.name == "SETITEMS" else ([stack.pop(-2), stack.pop()], stack)
                )
                _set_items(stack[-1], items)
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "GLOBAL" | "STACK_GLOBAL":
                name = ".".join(argument.split(" ") if argument else [stack.pop(-2), stack.pop()])
                if name not in allowed:
                    raise ValueError(f"its pickle asks for {name[:100]!r}, and only plain tensors are read")
                stack.append(Global(name))
            case "REDUCE":
                arguments, name = stack.pop(), stack.pop().name
                if name == "collections.OrderedDict":
                    stack.append({})
                    _set_items(stack[-1], [item for pair in (arguments[0] if arguments else ()) for item in pair[:2]])
                else:
                    stack.append(Call(name, tuple(arguments)))
            case "BINPERSID":
                stack.append(Call("persistent", tuple(stack.pop())))
            case "BUILD":
                stack.pop()  # A state dictionary's attributes, which hold no tensors.
            case name:
                raise ValueError(f"its pickle uses {name}, which plain tensors do not need")
    return stack.pop()
