"""The text of one C++ function under construction, and the helpers that it calls."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fuserope.ir.primitives import arithmetic, logic
from fuserope.kernels.codegen.code import Code

NARROW = {torch.bfloat16: "bf16", torch.float16: "fp16"}
"""These are held as floats. Each has the functions `load_`, `round_` and `store_`."""
STORED = dict.fromkeys(NARROW, "uint16_t") | {
    torch.float32: "float",
    torch.float64: "double",
    torch.bool: "uint8_t",
}
HELD = STORED | dict.fromkeys(NARROW, "float") | {torch.bool: "bool"}
"""The type of a variable."""
OPERATIONS = {
    **{op: entry.cpp for op, entry in arithmetic.ENTRIES.items() if entry.cpp},
    **{op: f"{{}} {sign} {{}}" for op, sign in (logic.COMPARISONS | logic.BITWISE).items()},
    "select": "{} ? {} : {}",
    "cast": "{}",
}

PREAMBLE = """#include <stdint.h>

typedef uint32_t __attribute__((may_alias, aligned(2))) Pair;
template <class To, class From> inline To as(From x) {
    union { From from; To to; } word = {x};
    return word.to;
}
inline float number(uint32_t x) { return as<float>(x); }
inline uint32_t bits(float x) { return as<uint32_t>(x); }

inline float load_bf16(uint32_t x) { return number(x << 16); }
inline uint32_t store_bf16(float x) { return bits(x) >> 16; }
inline float round_bf16(float x) {
    return number(x != x ? 0x7FC00000 : (bits(x) + 0x7FFF + (bits(x) >> 16 & 1)) & 0xFFFF0000);
}

// Compilers do not vectorise their own float16. The exponents' biases differ by 112.
inline float load_fp16(uint32_t x) {
    uint32_t infinite = (x & 0x7C00) == 0x7C00 ? 0x70000000 : 0;
    return number((x & 0x8000) << 16 | (x & 0x7FFF) << 13 | infinite) * 0x1p112f;
}
inline uint32_t store_fp16(float x) {
    return (bits(x) >> 16 & 0x8000) | (bits(x * 0x1p-112f) >> 13 & 0x7FFF);
}
inline float round_fp16(float x) {  // adding a number 2^13 times as large drops 13 bits
    float size = __builtin_fabsf(x), bounded = size < 0x1p16f ? size : 0x1p16f;
    float large = number(bits(bounded > 0x1p-14f ? bounded : 0x1p-14f) & 0x7F800000) * 0x1p13f;
    size = size + large - large;
    return __builtin_copysignf(size > 65504 ? __builtin_inff() : size, x);
}

// Some compilers contract despite their flags. None can look through an unknown `zero`.
static volatile uint32_t unknown_zero = 0;
inline float opaque(float x, uint32_t zero) { return number(bits(x) ^ zero); }
inline double opaque(double x, uint32_t zero) { return as<double>(as<uint64_t>(x) ^ zero); }

inline float fused(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline double fused(double a, double b, double c) { return __builtin_fma(a, b, c); }
inline float root(float x) { return __builtin_sqrtf(x); }
inline double root(double x) { return __builtin_sqrt(x); }
inline float magnitude(float x) { return __builtin_fabsf(x); }
inline double magnitude(double x) { return __builtin_fabs(x); }

// N running sums of under 4,096 terms each. Every 16 terms of a level become one of the next.
template <class T, int N> struct Cascade {
    T low[N] = {}, middle[N] = {}, high[N] = {};
    static void move(T* from, T* to) {
        for (int i = 0; i < N; i++) { to[i] += from[i]; from[i] = 0; }
    }
    void carry(int terms) {
        if (terms % 16 == 0) move(low, middle);
        if (terms % 256 == 0) move(middle, high);
    }
    T total(int i) const { return low[i] + middle[i] + high[i]; }
};

// Four vectors of running sums go along the row. The first also takes the vectors that are left.
template <int LANES, class T, int N> inline T row_sum(const T (&x)[N]) {
    constexpr int STEP = 4 * LANES;
    Cascade<T, STEP> sums;
    for (int turn = 0; turn < N / STEP; sums.carry(++turn))
        for (int i = 0; i < STEP; i++) sums.low[i] += x[turn * STEP + i];
    T lanes[LANES], total = 0;
    #pragma omp simd
    for (int i = 0; i < LANES; i++) {
        T sum = sums.total(i);
        for (int at = N / STEP * STEP; at + LANES <= N; at += LANES) sum += x[at + i];
        for (int at = LANES; at < STEP; at += LANES) sum += sums.total(at + i);
        lanes[i] = sum;
    }
    for (int at = N / LANES * LANES; at < N; at++) total += x[at];
    for (int i = 0; i < LANES; i++) total += lanes[i];
    return total;
}
"""


class CppCode(Code):
    @contextmanager
    def braces(self, header: str) -> Iterator[None]:
        with self.block(f"{header} {{".strip()):
            yield
        self.line("}")


def literal(number: float) -> str:
    return number.hex().replace("inf", "__builtin_inf()").replace("nan", '__builtin_nan("")')
