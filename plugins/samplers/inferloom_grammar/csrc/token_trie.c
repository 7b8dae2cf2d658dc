#include "token_trie.h"

#include <stdlib.h>

/* The lead bytes of UTF-8, C2 to F4. */
const Alphabet BEYOND_ASCII = {{0, 0, 0, 0x001FFFFFFFFFFFFCu}};

typedef struct {
    const uint8_t *bytes;
    int32_t length;
    int32_t id;
} Token;

static Token token_at(const TokenList *tokens, int32_t index) {
    int32_t start = tokens->starts[index];
    return (Token){tokens->bytes + start, tokens->starts[index + 1] - start, tokens->ids[index]};
}

bool is_valid_token_list(const TokenList *tokens, int64_t byte_count, int32_t size) {
    if (tokens->starts[0] != 0 || tokens->starts[tokens->count] != byte_count)
        return false;
    for (int32_t i = 0; i < tokens->count; i++) {
        int64_t length = (int64_t)tokens->starts[i + 1] - tokens->starts[i];
        if (length < 1 || length > MAX_TOKEN_BYTES || tokens->ids[i] < 0 || tokens->ids[i] >= size)
            return false;
    }
    for (int32_t i = 1; i < tokens->count; i++) {
        Token before = token_at(tokens, i - 1), token = token_at(tokens, i);
        int order = memcmp(before.bytes, token.bytes, (size_t)min_int(before.length, token.length));
        if (order > 0 || (order == 0 && before.length > token.length))
            return false;
    }
    return true;
}

/* Adds tokens in sorted order. `TokenTrie.path` holds the nodes of the last one. */
typedef struct {
    TokenTrie *trie;
    TrieNodes *nodes;
    Token last;
} TrieWriter;

static void close_nodes(TrieWriter *writer, int32_t from_depth) {
    for (int32_t depth = from_depth; depth < writer->last.length; depth++)
        writer->nodes->at[writer->trie->path.at[depth]].end = writer->nodes->count;
}

static void add_token(TrieWriter *writer, Token token) {
    TokenTrie *trie = writer->trie;
    int32_t shared = 0, limit = min_int(writer->last.length, token.length - 1);
    while (shared < limit && writer->last.bytes[shared] == token.bytes[shared])
        shared++;
    close_nodes(writer, shared);
    for (int32_t depth = shared; depth < token.length; depth++) {
        int32_t id = depth == token.length - 1 ? token.id : 32 * trie->words;
        trie->path.at[depth] = writer->nodes->count;
        PUSH(&trie->budget, *writer->nodes,
             (TrieNode){.token = id, .depth = (uint16_t)depth, .byte = token.bytes[depth]});
    }
    writer->last = token;
}

static int32_t count_characters(Token token) {
    int32_t count = 0;
    for (int32_t i = 0; i < token.length; i++)
        count += (token.bytes[i] & 0xC0) != 0x80;
    return count;
}

/* Whether it is valid UTF-8 within the alphabet. The last character may be cut short. */
static bool is_made_of(Token token, const Alphabet *alphabet) {
    for (int32_t i = 0; i < token.length;) {
        uint8_t lead = token.bytes[i++];
        if (!has_byte(alphabet, lead))
            return false;
        if (lead < 0x80)
            continue;
        /* These bounds keep out overlong forms, surrogates and what lies beyond U+10FFFF. */
        uint8_t low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
        uint8_t high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
        int32_t end = min_int(i + 1 + (lead >= 0xE0) + (lead >= 0xF0), token.length);
        for (; i < end; i++, low = 0x80, high = 0xBF)
            if (token.bytes[i] < low || token.bytes[i] > high)
                return false;
    }
    return true;
}

static void build_trie(TokenTrie *trie) {
    TrieWriter writer = {.trie = trie, .nodes = &trie->nodes};
    int byte = 0;
    for (int32_t i = 0; i < trie->tokens.count; i++) {
        Token token = token_at(&trie->tokens, i);
        while (byte <= token.bytes[0])
            trie->subtrees[byte++] = trie->nodes.count;
        add_token(&writer, token);
    }
    close_nodes(&writer, 0);
    while (byte <= 256)
        trie->subtrees[byte++] = trie->nodes.count;
}

static void group_by_length(TokenTrie *trie) {
    int32_t words = trie->words, total = (SHORT_TOKEN + 1) * words;
    RESERVE(&trie->budget, trie->up_to_length, total);
    uint32_t *masks = memset(trie->up_to_length.at, 0, (size_t)total * sizeof(uint32_t));
    TrieWriter writer = {.trie = trie, .nodes = &trie->long_tokens};
    for (int32_t i = 0; i < trie->tokens.count; i++) {
        Token token = token_at(&trie->tokens, i);
        int32_t characters = count_characters(token);
        if (characters <= SHORT_TOKEN)
            set_bit(masks + characters * words, token.id);
        else
            add_token(&writer, token);
    }
    close_nodes(&writer, 0);
    for (int32_t i = words; i < total; i++)
        masks[i] |= masks[i - words];
}

void init_token_trie(TokenTrie *trie) {
    trie->words = (trie->size + 31) / 32;
    for (int32_t i = 0; i < trie->tokens.count; i++)
        trie->longest = max_int(trie->longest, token_at(&trie->tokens, i).length);
    RESERVE(&trie->budget, trie->path, trie->longest + 1);
    RESERVE(&trie->budget, trie->mask, trie->words + 1);
    build_trie(trie);
    group_by_length(trie);
}

static void build_slice(TokenTrie *trie, Slice *slice, const Alphabet *alphabet) {
    *slice = (Slice){.mask = slice->mask, .others = slice->others}; /* no alphabet until built */
    slice->others.count = 0;
    RESERVE(&trie->budget, slice->mask, trie->words);
    memset(slice->mask.at, 0, (size_t)trie->words * sizeof(uint32_t));
    TrieWriter writer = {.trie = trie, .nodes = &slice->others};
    for (int32_t i = 0; i < trie->tokens.count; i++) {
        Token token = token_at(&trie->tokens, i);
        if (!has_byte(alphabet, token.bytes[0]))
            continue;
        if (!is_made_of(token, alphabet)) {
            add_token(&writer, token);
            continue;
        }
        set_bit(slice->mask.at, token.id);
        if (token.length > slice->longest)
            slice->longest = max_int(slice->longest, count_characters(token));
    }
    close_nodes(&writer, 0);
    slice->alphabet = *alphabet;
}

const Slice *slice_of(TokenTrie *trie, const Alphabet *alphabet) {
    Slice *chosen = NULL, *oldest = trie->slices;
    for (Slice *slice = trie->slices; slice < trie->slices + MAX_SLICES; slice++) {
        if (!memcmp(&slice->alphabet, alphabet, sizeof *alphabet))
            chosen = slice;
        if (slice->last_use < oldest->last_use)
            oldest = slice;
    }
    if (!chosen)
        build_slice(trie, chosen = oldest, alphabet);
    chosen->last_use = ++trie->clock;
    return chosen;
}

void free_token_trie(TokenTrie *trie) {
    free(trie->nodes.at);
    free(trie->long_tokens.at);
    free(trie->up_to_length.at);
    for (int i = 0; i < MAX_SLICES; i++) {
        free(trie->slices[i].mask.at);
        free(trie->slices[i].others.at);
    }
    free(trie->path.at);
    free(trie->mask.at);
}
