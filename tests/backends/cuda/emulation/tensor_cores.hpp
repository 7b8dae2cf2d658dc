// The warp-wide matrix instructions, written from the PTX manual and not from the kernels: its
// sections "Matrix Fragments for mma.m16n8k16 with floating point type" and "ldmatrix".

#include "machine.hpp"

struct MultiplyOperands {
    unsigned short a[8], b[4];
    float c[4];
};

inline void mma_m16n8k16(void *const *lanes) {
    float a[16][16], b[16][8], product[16][8] = {};
    for (int lane = 0; lane < 32; lane++) {
        const MultiplyOperands &own = *static_cast<MultiplyOperands *>(lanes[lane]);
        const int group = lane >> 2, in_group = lane % 4;
        for (int i = 0; i < 8; i++) {
            const int row = i < 2 || (4 <= i && i < 6) ? group : group + 8;
            a[row][in_group * 2 + (i & 1) + (i < 4 ? 0 : 8)] = half_to_float(own.a[i]);
        }
        for (int i = 0; i < 4; i++) {
            b[in_group * 2 + (i & 1) + (i < 2 ? 0 : 8)][group] = half_to_float(own.b[i]);
        }
    }
    for (int row = 0; row < 16; row++) {
        for (int k = 0; k < 16; k++) {
            for (int column = 0; column < 8; column++) {
                product[row][column] += a[row][k] * b[k][column];
            }
        }
    }
    for (int lane = 0; lane < 32; lane++) {
        for (int i = 0; i < 4; i++) {
            const int row = i < 2 ? lane >> 2 : (lane >> 2) + 8;
            static_cast<MultiplyOperands *>(lanes[lane])->c[i] +=
                product[row][lane % 4 * 2 + (i & 1)];
        }
    }
}

struct LoadOperands {
    const unsigned short *row;
    unsigned short registers[4][2];
};

// Lanes 0 to 7 give the rows of the first matrix, and so on. Four consecutive lanes receive a row,
// or with `.trans` a column.
template <bool IS_TRANSPOSED> void ldmatrix_x4(void *const *lanes) {
    for (int lane = 0; lane < 32; lane++) {
        for (int matrix = 0; matrix < 4; matrix++) {
            for (int i = 0; i < 2; i++) {
                const int line = lane / 4, along = lane % 4 * 2 + i;
                const int row = IS_TRANSPOSED ? along : line, column = IS_TRANSPOSED ? line : along;
                static_cast<LoadOperands *>(lanes[lane])->registers[matrix][i] =
                    static_cast<LoadOperands *>(lanes[8 * matrix + row])->row[column];
            }
        }
    }
}
