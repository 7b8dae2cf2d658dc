/* NEON with the dot product extension. */
#include <float.h>
#include <math.h>
#include <string.h>

#include "../kernels.h"

#ifdef ARCH_NEON
#include <arm_neon.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("dotprod"))), apply_to = function)
#elif defined(__GNUC__)
#pragma GCC target("arch=armv8.2-a+dotprod")
#endif

#define KERNELS neon_kernels
#define KERNELS_NAME "neon"

#include "neon.h"

#include "../kernels/all.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
