/* The tokens of one vocabulary as a flat trie, and the slices that save walking most of it.

   A slice is the precomputed mask of all tokens that are made of one alphabet. */
#pragma once

#include "storage.h"

enum {
    MAX_TOKEN_BYTES = 65535,
    SHORT_TOKEN = 24, /* characters; few tokens have more */
    MAX_SLICES = 64,
};

/* Nodes are in preorder. Tokens with the same bytes are siblings. */
typedef struct {
    int32_t token;  /* where none ends, a dummy id past the mask, so that a walk needs no branch */
    int32_t end;    /* the first node after this one's subtree */
    uint16_t depth; /* the bytes before this one */
    uint8_t byte;
} TrieNode;

typedef VECTOR(TrieNode) TrieNodes;

/* A set of characters, as their first bytes: some of ASCII, and all or none of the others. */
typedef ByteSet Alphabet;

extern const Alphabet BEYOND_ASCII;

typedef struct {
    Alphabet alphabet;
    VECTOR(uint32_t) mask; /* the tokens made of the alphabet alone */
    int32_t longest;       /* the most characters in one of them */
    TrieNodes others;      /* the tokens that start in the alphabet and then leave it */
    int64_t last_use;
} Slice;

/* The tokens that have text, sorted by it. */
typedef struct {
    const uint8_t *bytes;
    const int32_t *starts; /* count + 1 offsets into `bytes` */
    const int32_t *ids;
    int32_t count;
} TokenList;

typedef struct {
    Budget budget;
    TokenList tokens;
    int32_t size;  /* all ids are below this */
    int32_t words; /* in a mask. Masks made here have one more, for the dummy id. */
    int32_t longest;

    TrieNodes nodes;
    int32_t subtrees[257]; /* where the nodes under each first byte start */
    TrieNodes long_tokens;
    VECTOR(uint32_t) up_to_length; /* a mask for each count of characters to SHORT_TOKEN */

    Slice slices[MAX_SLICES];
    int64_t clock;

    VECTOR(int32_t) path; /* scratch: one entry for each depth */
    VECTOR(uint32_t) mask;
} TokenTrie;

static inline void set_bit(uint32_t *mask, int32_t token) {
    mask[token >> 5] |= (uint32_t)1 << (token & 31);
}

bool is_valid_token_list(const TokenList *tokens, int64_t byte_count, int32_t size);
void init_token_trie(TokenTrie *trie);
void free_token_trie(TokenTrie *trie);
/* Built on first use, in place of the least recently used one. */
const Slice *slice_of(TokenTrie *trie, const Alphabet *alphabet);
