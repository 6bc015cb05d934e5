# Written by fuserope's Report.save, which replaces or removes this file next time.
import triton
import triton.language as tl


@triton.jit
def rope_37048b4f(buffer0, buffer1, buffer2, buffer3):
    program = tl.program_id(0)
    row0 = program * 64 + tl.arange(0, 64)[:, None]
    live0 = row0 < 3
    at0 = row0 * 8
    lane0 = tl.arange(0, 4)[None, :]
    x0 = tl.load(buffer0 + tl.broadcast_to(at0 + lane0, (64, 4)), live0)
    x1 = tl.load(buffer1 + tl.broadcast_to(at0 + lane0, (64, 4)), live0)
    x2 = tl.load(buffer0 + tl.broadcast_to(at0 + 4 + lane0, (64, 4)), live0)
    x3 = tl.load(buffer2 + tl.broadcast_to(at0 + lane0, (64, 4)), live0)
    x4 = tl.load(buffer1 + tl.broadcast_to(at0 + 4 + lane0, (64, 4)), live0)
    x5 = tl.load(buffer2 + tl.broadcast_to(at0 + 4 + lane0, (64, 4)), live0)
    v0 = x0 * x1
    v1 = x2 * x3
    v2 = v0 + v1
    v3 = x2 * x4
    v4 = x0 * x5
    v5 = v3 + v4
    tl.store(buffer3 + tl.broadcast_to(at0 + lane0, (64, 4)), v2, live0)
    tl.store(buffer3 + tl.broadcast_to(at0 + 4 + lane0, (64, 4)), v5, live0)
