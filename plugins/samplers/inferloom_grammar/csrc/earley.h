/* An Earley parser whose sets are interned, so that they too are the states of a lazy DFA.

   An item's dot is a lexer state: what is left of its rule's body. Its origin is not a position
   but a frame, the interned set of items that were waiting for a rule there. So the same place in
   the grammar under the same open rules is the same state, wherever in the text it comes up. */
#pragma once

#include "lexer.h"

typedef int32_t StateId;

enum { DEAD, FINISHED };

typedef struct {
    Expr rest;
    int32_t rule;
    int32_t origin;
} Item;

/* A frame's entry: once `called` ends, `then` goes on. */
typedef struct {
    int32_t called;
    Item then;
} Waiter;

enum {
    OUTSIDE = -1, /* the rule and the origin of the grammar's root */
    HERE = -2,    /* the origin of a rule that began at this very frame */
};

/* An Earley set, identified by its kernel: the items that scanning the last byte produced. The
   fields are filled in on first use. */
typedef struct {
    ByteSet first;
    int32_t items_start, item_count; /* in `Parser.items`: those that can take a byte */
    int32_t frame;
    int32_t row; /* in `Parser.table`, or 0 until a walk of the trie reaches it */
    bool is_expanded;
    bool is_complete;
    bool skips_space;
} State;

typedef struct {
    Budget budget;
    Lexer lexer;
    StateId start;

    Interner kernels;
    VECTOR(State) states;
    VECTOR(Item) items;
    Interner frames;
    VECTOR(int32_t) exit_lengths; /* for each waiter of each frame, as far as measured */
    int32_t measured_frames;

    /* A row is a state's id, then for each byte class the next state's row. */
    VECTOR(int32_t) table;

    /* Scratch for the state that is being built. */
    VECTOR(Item) kernel;
    Interner agenda, waiting;
    VECTOR(Waiter) frame;
} Parser;

static inline const Waiter *waiters_of(const Parser *parser, int32_t frame, int32_t *count) {
    *count = key_length(&parser->frames, frame) / WORDS(Waiter);
    return key_of(&parser->frames, frame);
}

static inline const Item *kernel_of(const Parser *parser, StateId state, int32_t *count) {
    *count = key_length(&parser->kernels, state) / WORDS(Item);
    return key_of(&parser->kernels, state);
}

/* earley.c */
void init_parser(Parser *parser, const Bytecode *bytecode);
void free_parser(Parser *parser);
/* Forget what a call that failed left half done. */
void reset_scratch(Parser *parser);
/* Valid until the next state is made. */
State *expanded(Parser *parser, StateId state);
StateId scan(Parser *parser, StateId state, uint8_t byte);
/* The start, except that one leading space is no part of the text. */
StateId start_after_space(Parser *parser);
/* The union of `other` and of what follows once any of the rules, which are external, has ended. */
StateId resume(Parser *parser, StateId state, const int32_t *rules, int32_t count, StateId other);
/* This state without its far bounds. It has the same mask, so it serves as the key of a cache. */
StateId relaxed(Parser *parser, StateId state);

/* distance.c */
/* The length of a short text that completes the match. If not 0, some byte lowers it. */
int32_t distance(Parser *parser, StateId state);
