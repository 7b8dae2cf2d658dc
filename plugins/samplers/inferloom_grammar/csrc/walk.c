#include "walk.h"

#include "runs.h"

/* An entry of the transition table is the next state's row, or one of these. No row is at 0,
   because each comes after its state's id. */
enum { REJECTED = 0, UNKNOWN = -1 };

static int32_t row_of(Parser *parser, StateId id) {
    if (id == DEAD)
        return REJECTED;
    State *state = expanded(parser, id);
    if (!state->row) {
        const Lexer *lexer = &parser->lexer;
        RESERVE(&parser->budget, parser->table, lexer->class_count + 1);
        parser->table.at[parser->table.count++] = id;
        state->row = parser->table.count;
        parser->table.count += lexer->class_count;
        int32_t *row = parser->table.at + state->row;
        for (int32_t i = 0; i < lexer->class_count; i++)
            row[i] = has_byte(&state->first, lexer->class_byte[i]) ? UNKNOWN : REJECTED;
    }
    return state->row;
}

static StateId state_at(const Parser *parser, int32_t row) {
    return row == REJECTED ? DEAD : parser->table.at[row - 1];
}

static int32_t fill_entry(Parser *parser, int32_t row, uint8_t byte) {
    int32_t next = row_of(parser, scan(parser, state_at(parser, row), byte));
    parser->table.at[row + parser->lexer.byte_class[byte]] = next;
    return next;
}

/* Uses the table but adds no rows, which pay off only in a walk of the trie. */
StateId next_state(Parser *parser, StateId state, uint8_t byte) {
    int32_t row = parser->states.at[state].row;
    int32_t next = row ? parser->table.at[row + parser->lexer.byte_class[byte]] : UNKNOWN;
    return next == UNKNOWN ? scan(parser, state, byte) : state_at(parser, next);
}

/* Visits the nodes from `at` to `end`, which are whole subtrees of the root, and jumps over each
   subtree whose first byte is rejected. */
static inline void walk(Parser *parser, TokenTrie *trie, int32_t root, const TrieNodes *tree,
                        int32_t at, int32_t end, StateId *successors) {
    const uint8_t *byte_class = parser->lexer.byte_class;
    const int32_t *table = parser->table.at;
    const TrieNode *nodes = tree->at;
    int32_t *rows = trie->path.at;
    uint32_t *mask = trie->mask.at;
    rows[0] = root;
    while (at < end) {
        TrieNode node = nodes[at];
        int32_t next = table[rows[node.depth] + byte_class[node.byte]];
        if (next == UNKNOWN) {
            next = fill_entry(parser, rows[node.depth], node.byte);
            table = parser->table.at;
        }
        if (next == REJECTED) {
            at = node.end;
            continue;
        }
        rows[node.depth + 1] = next;
        if (!successors)
            set_bit(mask, node.token);
        else if (node.token < trie->size)
            successors[node.token] = state_at(parser, next);
        at++;
    }
}

static void walk_all(Parser *parser, TokenTrie *trie, int32_t root, const TrieNodes *nodes) {
    walk(parser, trie, root, nodes, 0, nodes->count, NULL);
}

/* Fills the mask for all tokens that start in the run's alphabet. False if the run is of no use. */
static bool use_slice(Parser *parser, TokenTrie *trie, const State *state, const Run *run) {
    if (run->count == 0 || (run->count < SHORT_TOKEN && !is_longest(parser, state, run)))
        return false;
    const Slice *slice = slice_of(trie, &run->alphabet);
    uint32_t *mask = trie->mask.at;
    int32_t words = trie->words;
    if (run->count >= slice->longest) {
        memcpy(mask, slice->mask.at, (size_t)words * sizeof *mask);
    } else {
        const uint32_t *fitting = trie->up_to_length.at + min_int(run->count, SHORT_TOKEN) * words;
        for (int32_t i = 0; i < words; i++)
            mask[i] = slice->mask.at[i] & fitting[i];
        if (run->count >= SHORT_TOKEN)
            walk_all(parser, trie, state->row, &trie->long_tokens);
    }
    walk_all(parser, trie, state->row, &slice->others);
    return true;
}

void find_mask(Parser *parser, TokenTrie *trie, StateId id) {
    row_of(parser, id);
    State state = *expanded(parser, id);
    Run run = find_run(parser, &state);
    if (!use_slice(parser, trie, &state, &run)) {
        memset(trie->mask.at, 0, (size_t)trie->words * sizeof(uint32_t));
        run.alphabet = (Alphabet){{0}};
    }
    for (int byte = 0; byte < 256; byte++)
        if (has_byte(&state.first, byte) && !has_byte(&run.alphabet, byte))
            walk(parser, trie, state.row, &trie->nodes, trie->subtrees[byte],
                 trie->subtrees[byte + 1], NULL);
}

void find_successors(Parser *parser, TokenTrie *trie, StateId state, StateId *successors) {
    int32_t row = row_of(parser, state);
    if (row != REJECTED)
        walk(parser, trie, row, &trie->nodes, 0, trie->nodes.count, successors);
}
