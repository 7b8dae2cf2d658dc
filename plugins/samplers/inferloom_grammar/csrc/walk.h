/* Walks of the token trie against the parser's table of transitions. */
#pragma once

#include "earley.h"
#include "token_trie.h"

StateId next_state(Parser *parser, StateId state, uint8_t byte);

/* Leaves in `trie->mask` the tokens whose text may come next. */
void find_mask(Parser *parser, TokenTrie *trie, StateId state);

/* Writes the state after each token. Tokens that may not come next are left as they were. */
void find_successors(Parser *parser, TokenTrie *trie, StateId state, StateId *successors);
