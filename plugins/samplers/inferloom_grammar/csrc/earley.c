#include "earley.h"

#include <stdlib.h>

static int compare_words(const int32_t *a, const int32_t *b, int count) {
    for (int i = 0; i < count; i++)
        if (a[i] != b[i])
            return a[i] < b[i] ? -1 : 1;
    return 0;
}

static int compare_items(const void *a, const void *b) {
    return compare_words(a, b, WORDS(Item));
}

static int compare_waiters(const void *a, const void *b) {
    return compare_words(a, b, WORDS(Waiter));
}

/* The state of the items in `parser->kernel`, which is left empty. */
static StateId intern_kernel(Parser *parser) {
    Item *items = parser->kernel.at;
    int32_t count = parser->kernel.count, distinct = 0;
    if (count > 1)
        qsort(items, (size_t)count, sizeof(Item), compare_items);
    for (int32_t i = 0; i < count; i++)
        if (i == 0 || compare_items(&items[i], &items[distinct - 1]))
            items[distinct++] = items[i];
    parser->kernel.count = 0;
    RESERVE(&parser->budget, parser->states, 1);
    StateId state = intern(&parser->budget, &parser->kernels, items, distinct * WORDS(Item));
    if (state == parser->states.count)
        PUSH(&parser->budget, parser->states, (State){0});
    return state;
}

static void add_to_kernel(Parser *parser, Item item) {
    spend(&parser->budget, 1);
    if (item.rest != NOTHING)
        PUSH(&parser->budget, parser->kernel, item);
}

static void add_kernel_of(Parser *parser, StateId state) {
    int32_t count;
    const Item *items = kernel_of(parser, state, &count);
    for (int32_t i = 0; i < count; i++)
        add_to_kernel(parser, items[i]);
}

static void add_to_agenda(Parser *parser, Item item) {
    spend(&parser->budget, 1);
    intern(&parser->budget, &parser->agenda, &item, WORDS(Item));
}

static void add_waiter(Parser *parser, int32_t called, Item then) {
    Waiter waiter = {called, then};
    spend(&parser->budget, 1);
    intern(&parser->budget, &parser->waiting, &waiter, WORDS(Waiter));
}

/* Iterates over the items that go on when `rule`, begun at `frame`, ends. `cursor` starts at 0. */
static bool next_caller(Parser *parser, int32_t frame, int32_t rule, int32_t *cursor, Item *item) {
    int32_t count;
    const Waiter *waiters = waiters_of(parser, frame, &count);
    while (*cursor < count) {
        spend(&parser->budget, 1);
        Waiter waiter = waiters[(*cursor)++];
        if (waiter.called == rule) {
            *item = waiter.then;
            if (item->origin == HERE)
                item->origin = frame;
            return true;
        }
    }
    return false;
}

static void predict(Parser *parser, Item item) {
    Lexer *lexer = &parser->lexer;
    int32_t base = lexer->stack.count;
    push_first_rules(lexer, item.rest);
    while (lexer->stack.count > base) {
        int32_t rule = lexer->stack.at[--lexer->stack.count];
        Expr rest = derive(lexer, item.rest, FIRST_RULE + rule);
        add_waiter(parser, rule, (Item){rest, item.rule, item.origin});
        add_to_agenda(parser, (Item){lexer->rules.at[rule].body, rule, HERE});
    }
}

/* A waiter with nothing left to match is replaced by its callers (Leo's optimization). So right
   recursion comes back to the same frame, and costs no more at its end than at its start. */
static int32_t intern_frame(Parser *parser) {
    parser->frame.count = 0;
    for (int32_t i = 0; i < key_count(&parser->waiting); i++) {
        Waiter waiter = *(const Waiter *)key_of(&parser->waiting, i);
        Item then = waiter.then, caller;
        if (then.rest == EMPTY && then.origin >= 0)
            for (int32_t at = 0; next_caller(parser, then.origin, then.rule, &at, &caller);)
                add_waiter(parser, waiter.called, caller);
        else
            PUSH(&parser->budget, parser->frame, waiter);
    }
    int32_t count = parser->frame.count;
    if (count > 1)
        qsort(parser->frame.at, (size_t)count, sizeof(Waiter), compare_waiters);
    return intern(&parser->budget, &parser->frames, parser->frame.at, count * WORDS(Waiter));
}

/* Predicts and completes until nothing is new. Returns whether the root has ended. */
static bool predict_and_complete(Parser *parser) {
    bool is_complete = false;
    for (int32_t i = 0; i < key_count(&parser->agenda); i++) {
        Item item = *(const Item *)key_of(&parser->agenda, i), caller;
        if (node_of(&parser->lexer, item.rest)->starts_with_call)
            predict(parser, item);
        /* A rule that ends where it began needs no completion: derivatives step over its call. */
        if (!is_nullable(&parser->lexer, item.rest) || item.origin == HERE)
            continue;
        if (item.origin == OUTSIDE)
            is_complete = true;
        else
            for (int32_t at = 0; next_caller(parser, item.origin, item.rule, &at, &caller);)
                add_to_agenda(parser, caller);
    }
    return is_complete;
}

static void expand(Parser *parser, StateId id) {
    clear_interner(&parser->agenda);
    clear_interner(&parser->waiting);
    int32_t count;
    const Item *kernel = kernel_of(parser, id, &count);
    for (int32_t i = 0; i < count; i++)
        add_to_agenda(parser, kernel[i]);

    State state = parser->states.at[id];
    state.is_complete = predict_and_complete(parser);
    state.frame = intern_frame(parser);
    state.items_start = parser->items.count;
    for (int32_t i = 0; i < key_count(&parser->agenda); i++) {
        Item item = *(const Item *)key_of(&parser->agenda, i);
        const ByteSet *first = &node_of(&parser->lexer, item.rest)->first;
        if (no_bytes(first))
            continue;
        if (item.origin == HERE)
            item.origin = state.frame;
        add_bytes(&state.first, first);
        PUSH(&parser->budget, parser->items, item);
    }
    state.item_count = parser->items.count - state.items_start;
    state.is_expanded = true;
    parser->states.at[id] = state;
}

State *expanded(Parser *parser, StateId state) {
    if (!parser->states.at[state].is_expanded)
        expand(parser, state);
    return &parser->states.at[state];
}

StateId scan(Parser *parser, StateId id, uint8_t byte) {
    const State *state = expanded(parser, id);
    if (state->skips_space && byte == ' ')
        return parser->start;
    if (!has_byte(&state->first, byte))
        return DEAD;
    for (int32_t i = 0; i < state->item_count; i++) {
        Item item = parser->items.at[state->items_start + i];
        item.rest = derive(&parser->lexer, item.rest, byte);
        add_to_kernel(parser, item);
    }
    return intern_kernel(parser);
}

StateId start_after_space(Parser *parser) {
    if (parser->start == DEAD)
        return DEAD;
    add_kernel_of(parser, parser->start);
    /* An item that matches nothing sets this kernel apart from the plain start's. */
    PUSH(&parser->budget, parser->kernel, (Item){NOTHING, OUTSIDE, OUTSIDE});
    StateId id = intern_kernel(parser);
    State *state = &parser->states.at[id];
    state->skips_space = true;
    add_byte(&state->first, ' ');
    return id;
}

StateId resume(Parser *parser, StateId state, const int32_t *rules, int32_t count, StateId other) {
    int32_t frame = expanded(parser, state)->frame;
    Item caller;
    for (int32_t i = 0; i < count; i++)
        for (int32_t at = 0; next_caller(parser, frame, rules[i], &at, &caller);)
            add_to_kernel(parser, caller);
    add_kernel_of(parser, other);
    return intern_kernel(parser);
}

StateId relaxed(Parser *parser, StateId state) {
    if (parser->states.at[state].skips_space)
        return state;
    add_kernel_of(parser, state);
    for (int32_t i = 0; i < parser->kernel.count; i++)
        parser->kernel.at[i].rest = relax(&parser->lexer, parser->kernel.at[i].rest);
    return intern_kernel(parser);
}

static StateId root_state(Parser *parser, Expr rest) {
    add_to_kernel(parser, (Item){rest, OUTSIDE, OUTSIDE});
    return intern_kernel(parser);
}

void init_parser(Parser *parser, const Bytecode *bytecode) {
    parser->lexer.budget = &parser->budget;
    Expr root = load_bytecode(&parser->lexer, bytecode);
    root_state(parser, NOTHING); /* DEAD */
    root_state(parser, EMPTY);   /* FINISHED */
    parser->start = root_state(parser, root);
}

void reset_scratch(Parser *parser) {
    parser->lexer.depth = parser->lexer.stack.count = parser->lexer.path.count = 0;
    parser->kernel.count = 0;
}

void free_parser(Parser *parser) {
    free_lexer(&parser->lexer);
    free_interner(&parser->kernels);
    free(parser->states.at);
    free(parser->items.at);
    free_interner(&parser->frames);
    free(parser->exit_lengths.at);
    free(parser->table.at);
    free(parser->kernel.at);
    free_interner(&parser->agenda);
    free_interner(&parser->waiting);
    free(parser->frame.at);
}
