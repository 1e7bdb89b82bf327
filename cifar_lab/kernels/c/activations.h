/* Activations and their derivatives. The order is that of ACTIVATIONS in operators.py. */
#pragma once
#include "vectors.h"

enum { IDENTITY, RELU, SILU };

/* e^x = 2^n e^r, with n whole and r small. Beyond +-80 a sigmoid no longer changes. */
INLINE Floats bounded_exp(Floats x) {
    const float rounder = 0x1.8p23f; /* adding it leaves a whole number in the low bits */
    x = where(x > 80, ZEROS + 80, where(x < -80, ZEROS - 80, x));
    Floats rounded = x * 1.44269504f + rounder, n = rounded - rounder;
    Floats r = x - n * 0.693359375f + n * 2.12194440e-4f; /* log(2), in two parts */
    Floats series = r * (1.f / 720) + 1.f / 120;
    series = ((((series * r + 1.f / 24) * r + 1.f / 6) * r + 0.5f) * r + 1) * r + 1;
    return (Floats)((Bits)series + ((Bits)rounded << 23));
}

INLINE Floats activate(long activation, Floats x) {
    if (activation == RELU) return where(x < 0, ZEROS, x);
    if (activation == SILU) return x / (1 + bounded_exp(-x));
    return x;
}

INLINE Floats through_activation(long activation, Floats x, Floats grad) {
    if (activation == RELU) return where(x <= 0, ZEROS, grad);
    if (activation != SILU) return grad;
    Floats sigmoid = 1 / (1 + bounded_exp(-x));
    return grad * sigmoid * (1 + x * (1 - sigmoid));
}
