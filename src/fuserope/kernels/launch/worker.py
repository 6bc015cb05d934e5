"""Compiles a Triton kernel. As a script it fills Triton's cache, and starts fast without torch."""

from __future__ import annotations

import hashlib
import json
import linecache
import sys
from collections.abc import Iterable, Mapping
from typing import Any


def define(source: str, name: str, keeps_text: bool = False) -> Any:
    """The `@triton.jit` function `name` of generated code, which is never written to disk."""
    digest = hashlib.sha256(source.encode()).hexdigest()
    file = f"<fuserope {digest[:16]}>"
    scope: dict[str, Any] = {"__name__": "fuserope.generated"}
    # Triton reads a function's text through `inspect`: on decoration, or when interpreting it.
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    exec(compile(source, file, "exec"), scope)
    if not keeps_text:
        del linecache.cache[file]
    scope[name].hash = digest + name  # the text is complete, so Triton need not walk it for a key
    return scope[name]


def build(
    function: Any,
    signature: Mapping[str, str],
    aligned: Iterable[str],
    constants: Mapping[str, Any],
    warps: int,
    shared: int,
    backend: str,
    arch: int | str,
) -> Any:
    """Compiles `function` for a GPU, which need not be present, with no contracted products.

    `shared` is the memory that its inline assembly uses.
    """
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    names = function.arg_names
    types = {name: signature.get(name, "constexpr") for name in names}
    hints = {(names.index(name),): [["tt.divisibility", 16]] for name in sorted(aligned)}
    options = {"num_warps": warps, "enable_fp_fusion": False}
    options |= {"debug": "tl.device_assert" in function.src, "sanitize_overflow": False}
    if shared:  # or ptxas saves registers for programs that cannot fit
        options["maxnreg"] = 168
    options["enable_reflect_ftz"] = False  # or libdevice flushes denormals, which ATen keeps
    gpu = GPUTarget(backend, arch, 64 if str(arch).startswith("gfx9") else 32)
    return triton.compile(ASTSource(function, types, dict(constants), hints), gpu, options)


if __name__ == "__main__":
    import triton.runtime.cache

    if len(sys.argv) > 1:  # the parent has hashed Triton already
        triton.runtime.cache.triton_key = lambda: sys.argv[1]
    triton.runtime.cache.triton_key()
    for line in sys.stdin:
        triton.knobs.cache.dir, text, kernel, *settings = json.loads(line)
        build(define(text, kernel), *settings)
        print(flush=True)
