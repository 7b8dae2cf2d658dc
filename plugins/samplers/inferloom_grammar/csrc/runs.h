/* Proofs that a state takes any text of some alphabet, which lets a mask use a whole slice. */
#pragma once

#include "earley.h"
#include "token_trie.h"

/* Every text of up to `count` characters of the alphabet may come next. */
typedef struct {
    Alphabet alphabet;
    int32_t count;
    int32_t tail; /* bytes that are enough to end the match after such a text */
} Run;

/* The most useful run that a bounded search finds. Its count is 0 if there is none. */
Run find_run(const Parser *parser, const State *state);

/* Whether it is certain that no longer text of the run's alphabet may come next. */
bool is_longest(const Parser *parser, const State *state, const Run *run);
