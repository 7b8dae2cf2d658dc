/* Chooses one row's experts. */
#include <math.h>

#include "machine.h"

/* The best few so far, best first. Ids are floats, as they are in a row. */
typedef struct {
    float *ids, *ranks;
    int count;
} Best;

static bool outranks(float rank, float other) {
    return !isnan(other) && !(rank <= other);
}

/* A NaN ranks highest, so that it reaches the result. A tie goes to the lower id. */
static void find_best(Best best, const float *ranks, int count) {
    for (int id = 0; id < count; id++) {
        int place = MIN(id, best.count);
        for (; place > 0 && outranks(ranks[id], best.ranks[place - 1]); place--) {
            if (place < best.count) {
                best.ids[place] = best.ids[place - 1];
                best.ranks[place] = best.ranks[place - 1];
            }
        }
        if (place < best.count) {
            best.ids[place] = (float)id;
            best.ranks[place] = ranks[id];
        }
    }
}

static void softmax(float *scores, const float *logits, int count) {
    float highest = -INFINITY, sum = 0;
    for (int i = 0; i < count; i++)
        highest = MAX(logits[i], highest);
    for (int i = 0; i < count; i++)
        sum += scores[i] = expf(logits[i] - highest);
    for (int i = 0; i < count; i++)
        scores[i] /= sum;
}

static bool contains(const float *ids, int count, int id) {
    for (int i = 0; i < count; i++)
        if (ids[i] == (float)id)
            return true;
    return false;
}

/* `work` has room for three floats an expert. */
static void keep_best_groups(const Route *route, float *ranks, int experts, float *work) {
    const int size = experts / route->groups;
    float *group_ranks = work;
    Best best = {work + experts, work + 2 * experts, route->group_top};
    for (int group = 0; group < route->groups; group++) {
        find_best(best, ranks + group * size, size);
        group_ranks[group] = 0;
        for (int i = best.count - 1; i >= 0; i--)
            group_ranks[group] += best.ranks[i];
    }
    best.count = route->groups_used;
    find_best(best, group_ranks, route->groups);
    for (int group = 0; group < route->groups; group++)
        if (!contains(best.ids, best.count, group))
            for (int i = 0; i < size; i++)
                ranks[group * size + i] = -INFINITY;
}

static void sort_ascending(float *ids, int count) {
    for (int sorted = 1; sorted < count; sorted++) {
        float id = ids[sorted];
        int place = sorted;
        for (; place > 0 && ids[place - 1] > id; place--)
            ids[place] = ids[place - 1];
        ids[place] = id;
    }
}

void choose_experts(const Route *route, const float *logits, int experts, float *out) {
    float *ids = out, *weights = ids + route->used;
    float *scores = weights + route->used, *ranks = scores + experts;
    if (route->is_sigmoid)
        for (int i = 0; i < experts; i++)
            scores[i] = 1 / (1 + expf(-logits[i]));
    else
        softmax(scores, logits, experts);
    for (int i = 0; i < experts; i++)
        ranks[i] = route->bias.values ? scores[i] + route->bias.values[i] : scores[i];
    if (route->groups > 1)
        keep_best_groups(route, ranks, experts, ranks + experts);
    find_best((Best){ids, weights, route->used}, ranks, experts);
    sort_ascending(ids, route->used);

    float sum = 0;
    for (int i = 0; i < route->used; i++)
        sum += weights[i] = scores[(int)ids[i]];
    for (int i = 0; i < route->used; i++)
        weights[i] = (route->normalizes ? weights[i] / (sum + 1e-20f) : weights[i]) * route->scale;
}
