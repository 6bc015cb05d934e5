"""Where in the user's program a node comes from."""

from __future__ import annotations

import os
import re

import torch
from torch import fx

from fuserope.ir.remarks import Hoisted, Location, Missed, Reason

_FRAME = re.compile(r'File "(?P<file>[^"\n]+)", line (?P<line>\d+), in .*(?:\n {4}(?P<code>.*))?')
_TORCH = os.path.dirname(torch.__file__) + os.sep
_ROOT = re.compile(r"L\['args'\]\[0\]|G\['__import_\w+'\]\.\w+|[LG]\['[^']+'\]|")
_CHILDREN = re.compile(r"\.__dict__\['_modules'\]|\._modules(?=\[)")
_PRIVATE_DICT = re.compile(r"\._\w+\[")
_ACCESS = re.compile(r"\['([^']+)'\]|\[(\d+)\]")


def is_in_torch(file: str) -> bool:
    return file.startswith(_TORCH)


def location(node: fx.Node) -> Location:
    """The innermost frame outside torch itself."""
    frames = list(_FRAME.finditer(node.meta.get("stack_trace") or ""))
    frames = [frame for frame in frames if not is_in_torch(frame["file"])] or frames
    if not frames:
        return Location("<unknown>", 0)
    frame = frames[-1]
    return Location(frame["file"], int(frame["line"]), (frame["code"] or "").strip())


def module_path(node: fx.Node) -> str:
    """The innermost module's path from the compiled one, as `named_modules` spells it."""
    stack = list((node.meta.get("nn_module_stack") or {}).values())
    if not stack:
        return ""
    # A function that is wrapped for a hub kernel is a module too, but has no path: it is a global,
    # or lies in a private dict.
    root = _ROOT.findall(stack[0][0])[0]
    sources = [_CHILDREN.sub("", source) for source, _ in stack if source.startswith(root)]
    path = next((x for x in reversed(sources) if not _PRIVATE_DICT.search(x)), sources[0])
    path = path.removeprefix(root) if root else f".{path}"  # export has no root
    names = _ACCESS.sub(lambda access: "." + access[access.lastindex or 0], path).split(".")[1:]
    return ".".join(names[1:] if names[:1] == ["self"] else names)


def missed(node: fx.Node, reason: Reason, detail: str, advice: str, *others: fx.Node) -> Missed:
    here = location(node)
    lines = dict.fromkeys(location(other) for other in sorted(others) if other.op != "placeholder")
    related = tuple(line for line in lines if line != here)
    return Missed(here, module_path(node), reason, node.name, detail, advice, related)


def hoisted(node: fx.Node, what: str, removed: int) -> Hoisted:
    return Hoisted(location(node), module_path(node), what, removed)


def target_name(node: fx.Node) -> str:
    """The name of the function or method that `node` calls, without an overload's."""
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]
