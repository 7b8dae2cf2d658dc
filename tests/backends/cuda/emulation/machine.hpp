// What emulated kernels need from the machine that runs them.

#pragma once

struct Index {
    unsigned x, y, z;
};

struct Kernel {
    void (*call)(char *arguments); // one after another, each padded to eight bytes
    const char *types;
    const int *sizes;
    long max_threads;
    char *shared_start;
    char *shared_stop;
};

// These four never change as far as one thread can see.
Index thread_index() __attribute__((const));
Index block_index() __attribute__((const));
Index block_size() __attribute__((const));
Index grid_size() __attribute__((const));

void wait_at_barrier(int line);
unsigned shuffle(unsigned lanes, unsigned value, int distance);

// These take the words of CUDA's vector types.
void multiply_in_warp(float *sums, const unsigned *a, const unsigned *b);
void load_in_warp(unsigned *words, const void *row, bool is_transposed);
void start_copy(void *shared, const void *global);
void wait_for_copies();

// On a GPU, one instruction each.
unsigned multiply_add_halves(unsigned a, unsigned b, unsigned c) __attribute__((const));
extern "C" float half_to_float(unsigned short bits) __attribute__((const));
extern "C" unsigned short float_to_half(float value) __attribute__((const));
