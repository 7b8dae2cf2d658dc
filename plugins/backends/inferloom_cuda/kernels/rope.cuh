// Rotary embedding, a value at a time, so that whichever kernel reads a head can apply it.

#include "common.cuh"

// With no pairs it changes nothing.
struct Rope {
    const float *frequencies;
    int pairs;
    int is_adjacent;
    float magnitude;

    DEVICE float rotated(const float *head, int index, int position) const {
        if (index >= 2 * pairs) {
            return head[index];
        }
        const bool is_second = is_adjacent ? index % 2 : index >= pairs;
        const int distance = is_adjacent ? 1 : pairs;
        const int pair = is_adjacent ? index / 2 : index % pairs;
        float sine, cosine;
        sincosf(__fmul_rn(float(position), frequencies[pair]), &sine, &cosine);
        const float partner = is_second ? head[index - distance] : -head[index + distance];
        return (head[index] * cosine + partner * sine) * magnitude;
    }
};
