#include "vocabulary.h"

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

bool is_sound_list(const TokenList *tokens, int64_t byte_count, int32_t size) {
    if (tokens->starts[0] != 0 || tokens->starts[tokens->count] != byte_count)
        return false;
    for (int32_t i = 0; i < tokens->count; i++) {
        int64_t length = (int64_t)tokens->starts[i + 1] - tokens->starts[i];
        if (length < 1 || length > MAX_TOKEN_BYTES || tokens->ids[i] < 0 || tokens->ids[i] >= size)
            return false;
    }
    for (int32_t i = 1; i < tokens->count; i++) {
        Token before = token_at(tokens, i - 1), token = token_at(tokens, i);
        int order = memcmp(before.bytes, token.bytes, (size_t)least(before.length, token.length));
        if (order > 0 || (order == 0 && before.length > token.length))
            return false;
    }
    return true;
}

/* Adds tokens in sorted order. `Vocabulary.path` holds the nodes of the last one. */
typedef struct {
    Vocabulary *vocabulary;
    Trie *trie;
    Token last;
} TrieWriter;

static void close_nodes(TrieWriter *writer, int32_t from_depth) {
    for (int32_t depth = from_depth; depth < writer->last.length; depth++)
        writer->trie->at[writer->vocabulary->path.at[depth]].end = writer->trie->count;
}

static void add_token(TrieWriter *writer, Token token) {
    Vocabulary *vocabulary = writer->vocabulary;
    int32_t shared = 0, limit = least(writer->last.length, token.length - 1);
    while (shared < limit && writer->last.bytes[shared] == token.bytes[shared])
        shared++;
    close_nodes(writer, shared);
    for (int32_t depth = shared; depth < token.length; depth++) {
        int32_t id = depth == token.length - 1 ? token.id : 32 * vocabulary->words;
        vocabulary->path.at[depth] = writer->trie->count;
        PUSH(&vocabulary->budget, *writer->trie,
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
        int32_t end = least(i + 1 + (lead >= 0xE0) + (lead >= 0xF0), token.length);
        for (; i < end; i++, low = 0x80, high = 0xBF)
            if (token.bytes[i] < low || token.bytes[i] > high)
                return false;
    }
    return true;
}

static void build_trie(Vocabulary *vocabulary) {
    TrieWriter writer = {.vocabulary = vocabulary, .trie = &vocabulary->trie};
    int byte = 0;
    for (int32_t i = 0; i < vocabulary->tokens.count; i++) {
        Token token = token_at(&vocabulary->tokens, i);
        while (byte <= token.bytes[0])
            vocabulary->subtrees[byte++] = vocabulary->trie.count;
        add_token(&writer, token);
    }
    close_nodes(&writer, 0);
    while (byte <= 256)
        vocabulary->subtrees[byte++] = vocabulary->trie.count;
}

static void group_by_length(Vocabulary *vocabulary) {
    int32_t words = vocabulary->words, total = (SHORT_TOKEN + 1) * words;
    RESERVE(&vocabulary->budget, vocabulary->up_to_length, total);
    uint32_t *masks = memset(vocabulary->up_to_length.at, 0, (size_t)total * sizeof(uint32_t));
    TrieWriter writer = {.vocabulary = vocabulary, .trie = &vocabulary->long_tokens};
    for (int32_t i = 0; i < vocabulary->tokens.count; i++) {
        Token token = token_at(&vocabulary->tokens, i);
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

void start_vocabulary(Vocabulary *vocabulary) {
    vocabulary->words = (vocabulary->size + 31) / 32;
    for (int32_t i = 0; i < vocabulary->tokens.count; i++)
        vocabulary->longest = most(vocabulary->longest, token_at(&vocabulary->tokens, i).length);
    RESERVE(&vocabulary->budget, vocabulary->path, vocabulary->longest + 1);
    RESERVE(&vocabulary->budget, vocabulary->mask, vocabulary->words + 1);
    build_trie(vocabulary);
    group_by_length(vocabulary);
}

static void build_slice(Vocabulary *vocabulary, Slice *slice, const Alphabet *alphabet) {
    *slice = (Slice){.mask = slice->mask, .others = slice->others}; /* no alphabet until built */
    slice->others.count = 0;
    RESERVE(&vocabulary->budget, slice->mask, vocabulary->words);
    memset(slice->mask.at, 0, (size_t)vocabulary->words * sizeof(uint32_t));
    TrieWriter writer = {.vocabulary = vocabulary, .trie = &slice->others};
    for (int32_t i = 0; i < vocabulary->tokens.count; i++) {
        Token token = token_at(&vocabulary->tokens, i);
        if (!has_byte(alphabet, token.bytes[0]))
            continue;
        if (!is_made_of(token, alphabet)) {
            add_token(&writer, token);
            continue;
        }
        set_bit(slice->mask.at, token.id);
        if (token.length > slice->longest)
            slice->longest = most(slice->longest, count_characters(token));
    }
    close_nodes(&writer, 0);
    slice->alphabet = *alphabet;
}

const Slice *slice_of(Vocabulary *vocabulary, const Alphabet *alphabet) {
    Slice *chosen = NULL, *stalest = vocabulary->slices;
    for (Slice *slice = vocabulary->slices; slice < vocabulary->slices + MAX_SLICES; slice++) {
        if (!memcmp(&slice->alphabet, alphabet, sizeof *alphabet))
            chosen = slice;
        if (slice->last_use < stalest->last_use)
            stalest = slice;
    }
    if (!chosen)
        build_slice(vocabulary, chosen = stalest, alphabet);
    chosen->last_use = ++vocabulary->clock;
    return chosen;
}

void free_vocabulary(Vocabulary *vocabulary) {
    free(vocabulary->trie.at);
    free(vocabulary->long_tokens.at);
    free(vocabulary->up_to_length.at);
    for (int i = 0; i < MAX_SLICES; i++) {
        free(vocabulary->slices[i].mask.at);
        free(vocabulary->slices[i].others.at);
    }
    free(vocabulary->path.at);
    free(vocabulary->mask.at);
}
