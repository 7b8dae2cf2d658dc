/* How many bytes complete the match from a state. Frames are measured only on demand. */
#include "earley.h"

static int32_t *exit_lengths_of(const Parser *parser, int32_t frame) {
    return parser->exit_lengths.at + key_start(&parser->frames, frame) / WORDS(Waiter);
}

/* The bytes that finish the item's rule and then all the rules that are open around it. */
static int32_t length_to_end(Parser *parser, Item item) {
    int32_t outer = 0, count;
    if (item.origin != OUTSIDE) {
        const Waiter *waiters = waiters_of(parser, item.origin, &count);
        const int32_t *lengths = exit_lengths_of(parser, item.origin);
        spend(&parser->budget, count);
        outer = MAX_LENGTH;
        for (int32_t i = 0; i < count; i++)
            if (waiters[i].called == item.rule)
                outer = min_int(outer, lengths[i]);
    }
    return capped((int64_t)node_of(&parser->lexer, item.rest)->length + outer);
}

/* A waiter depends on an earlier frame, which is already measured, or on another waiter of this
   frame, so iterate to a fixed point. */
static void measure(Parser *parser, int32_t frame) {
    int32_t count;
    const Waiter *waiters = waiters_of(parser, frame, &count);
    RESERVE(&parser->budget, parser->exit_lengths, count + 1);
    int32_t *lengths = exit_lengths_of(parser, frame);
    for (int32_t i = 0; i < count; i++)
        lengths[i] = MAX_LENGTH;
    for (bool changed = true; changed;) {
        changed = false;
        for (int32_t i = 0; i < count; i++) {
            Item then = waiters[i].then;
            if (then.origin == HERE)
                then.origin = frame;
            int32_t length = length_to_end(parser, then);
            changed |= length < lengths[i];
            lengths[i] = min_int(lengths[i], length);
        }
    }
    parser->exit_lengths.count += count;
}

int32_t distance(Parser *parser, StateId state) {
    for (; parser->measured_frames < key_count(&parser->frames); parser->measured_frames++)
        measure(parser, parser->measured_frames);
    int32_t count, nearest = MAX_LENGTH;
    const Item *items = kernel_of(parser, state, &count);
    for (int32_t i = 0; i < count; i++)
        if (items[i].rest != NOTHING)
            nearest = min_int(nearest, length_to_end(parser, items[i]));
    return nearest;
}
