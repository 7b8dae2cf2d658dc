/* The tokens of one vocabulary as a flat trie, and the slices that save walking most of it. */
#pragma once

#include "storage.h"

enum {
    MAX_TOKEN_BYTES = 65535,
    SHORT_TOKEN = 24, /* characters; few tokens have more */
    MAX_SLICES = 64,
};

/* Nodes are in preorder. Tokens with the same bytes are siblings. */
typedef struct {
    int32_t token;  /* the spare id, where no token ends */
    int32_t end;    /* the first node after this one's subtree */
    uint16_t depth; /* the bytes before this one */
    uint8_t byte;
} TrieNode;

typedef VECTOR(TrieNode) Trie;

/* A set of characters, as their first bytes: some of ASCII, and all or none of the others. */
typedef ByteSet Alphabet;

extern const Alphabet BEYOND_ASCII;

typedef struct {
    Alphabet alphabet;
    VECTOR(uint32_t) mask; /* the tokens made of the alphabet alone */
    int32_t longest;       /* the most characters in one of them */
    Trie others;           /* the tokens that start in the alphabet and then leave it */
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
    int32_t words; /* in a mask. Masks made here have one more, for the spare id. */
    int32_t longest;

    Trie trie;
    int32_t subtrees[257]; /* where the nodes under each first byte start */
    Trie long_tokens;
    VECTOR(uint32_t) up_to_length; /* a mask for each count of characters to SHORT_TOKEN */

    Slice slices[MAX_SLICES];
    int64_t clock;

    VECTOR(int32_t) path; /* scratch: one entry for each depth */
    VECTOR(uint32_t) mask;
} Vocabulary;

static inline void set_bit(uint32_t *mask, int32_t token) {
    mask[token >> 5] |= (uint32_t)1 << (token & 31);
}

bool is_sound_list(const TokenList *tokens, int64_t byte_count, int32_t size);
void start_vocabulary(Vocabulary *vocabulary);
void free_vocabulary(Vocabulary *vocabulary);
/* Built on first use, in place of the one that has gone unused for longest. */
const Slice *slice_of(Vocabulary *vocabulary, const Alphabet *alphabet);
