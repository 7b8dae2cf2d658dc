// What emulated kernels need from the machine that runs them.

struct Index {
    unsigned x, y, z;
};

struct Kernel {
    void (*call)(char *arguments); // eight bytes to an argument
    const char *types;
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

// On a GPU, one instruction each.
extern "C" float half_to_float(unsigned short bits) __attribute__((const));
extern "C" unsigned short float_to_half(float value) __attribute__((const));
