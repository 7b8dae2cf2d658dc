#include "runs.h"

enum {
    MIN_ALPHABET = 24, /* with fewer characters, the walk itself is short */
    FUEL = 1000,       /* nodes to look at; giving up costs only speed */
};

typedef struct {
    const Lexer *lexer;
    int32_t fuel;
} Analysis;

static const Run NO_RUN = {0};

/* Characters that are each a whole match. */
static Alphabet single_characters(Analysis *analysis, Expr expr) {
    const Node *node = node_of(analysis->lexer, expr);
    Alphabet found = {{0}};
    if (node->matches_non_ascii)
        return BEYOND_ASCII;
    if (node->op == OP_BYTES)
        return (Alphabet){{node->first.bits[0], node->first.bits[1]}};
    if (node->op == OP_EITHER && analysis->fuel-- > 0) {
        found = single_characters(analysis, node->left);
        Alphabet more = single_characters(analysis, node->right);
        add_bytes(&found, &more);
    }
    return found;
}

static Run better(Run a, Run b) {
    int a_worth = count_bytes(&a.alphabet) * min_int(a.count, SHORT_TOKEN);
    int b_worth = count_bytes(&b.alphabet) * min_int(b.count, SHORT_TOKEN);
    return a_worth > b_worth || (a_worth == b_worth && a.count >= b.count) ? a : b;
}

static Run run_of(Analysis *analysis, Expr expr);

static Run run_of_sequence(Analysis *analysis, const Node *node) {
    Run head = run_of(analysis, node->left);
    head.tail = capped((int64_t)head.tail + node_of(analysis->lexer, node->right)->length);
    if (is_nullable(analysis->lexer, node->left))
        return better(head, run_of(analysis, node->right));
    Alphabet opening = single_characters(analysis, node->left);
    if (no_bytes(&opening))
        return head;
    Run rest = run_of(analysis, node->right);
    rest.alphabet = common_bytes(rest.alphabet, &opening);
    rest.count += rest.count != UNBOUNDED;
    rest.tail = capped(rest.tail + 1);
    return better(head, rest);
}

/* An unbounded run can be as long as any minimum size, so only the maximum limits it. */
static Run run_of_sized(Analysis *analysis, const Node *node) {
    const Node *size = node_of(analysis->lexer, node->right);
    Run run = run_of(analysis, node->left);
    if (run.count != UNBOUNDED || size->op != OP_REPEAT || run.tail >= size->high)
        return NO_RUN;
    return (Run){run.alphabet, size->high == UNBOUNDED ? UNBOUNDED : size->high - run.tail,
                 MAX_LENGTH};
}

static Run run_of(Analysis *analysis, Expr expr) {
    const Node *node = node_of(analysis->lexer, expr);
    if (count_bytes(&node->first) < MIN_ALPHABET || analysis->fuel-- <= 0)
        return NO_RUN;
    switch (node->op) {
    case OP_REPEAT: {
        Run run = {single_characters(analysis, node->left), node->high, node->length};
        if (node->high > 1 && !no_bytes(&run.alphabet))
            return run;
        Run inner = run_of(analysis, node->left);
        inner.tail = capped((int64_t)inner.tail + node->length);
        return better(run, inner);
    }
    case OP_SEQUENCE:
        return run_of_sequence(analysis, node);
    case OP_EITHER:
        return better(run_of(analysis, node->left), run_of(analysis, node->right));
    case OP_SIZED:
        return run_of_sized(analysis, node);
    case OP_WITHOUT: { /* an unbounded run can be extended past any finite set of exceptions */
        Run run = run_of(analysis, node->left);
        run.tail = MAX_LENGTH;
        bool outgrows =
            run.count == UNBOUNDED && !node_of(analysis->lexer, node->right)->is_infinite;
        return outgrows ? run : NO_RUN;
    }
    default:
        return NO_RUN;
    }
}

Run find_run(const Parser *parser, const State *state) {
    Analysis analysis = {&parser->lexer, FUEL};
    Run best = NO_RUN;
    for (int32_t i = 0; i < state->item_count && !state->skips_space; i++)
        best = better(best, run_of(&analysis, parser->items.at[state->items_start + i].rest));
    return count_bytes(&best.alphabet) >= MIN_ALPHABET ? best : NO_RUN;
}

/* An upper bound on the text of one alphabet that an expression can take. */
typedef struct {
    int32_t characters;
    bool can_end;
} Reach;

static Reach reach_of(Analysis *analysis, Expr expr, const Alphabet *alphabet) {
    const Node *node = node_of(analysis->lexer, expr);
    ByteSet starts = common_bytes(node->first, alphabet);
    if (node->starts_with_call || analysis->fuel-- <= 0)
        return (Reach){MAX_LENGTH, true};
    if (node->matches_non_ascii)
        return (Reach){!no_bytes(&starts), !no_bytes(&starts)};
    if (no_bytes(&starts))
        return (Reach){0, node->length == 0};
    if (node->op == OP_BYTES) /* after a lead byte, the count of characters is lost */
        return (Reach){starts.bits[3] ? MAX_LENGTH : 1, true};
    if (node->op == OP_MULTIPLE || node->op == OP_ANY_ORDER)
        return (Reach){MAX_LENGTH, true};

    Reach left = reach_of(analysis, node->left, alphabet);
    if (node->op == OP_REPEAT)
        return (Reach){capped((int64_t)left.characters * node->high), true};
    if (node->op == OP_WITHOUT || (node->op == OP_SEQUENCE && !left.can_end))
        return left;
    Reach right = reach_of(analysis, node->right, alphabet);
    if (node->op == OP_SEQUENCE)
        return (Reach){capped((int64_t)left.characters + right.characters), right.can_end};
    if (node->op == OP_EITHER)
        return (Reach){max_int(left.characters, right.characters), left.can_end || right.can_end};
    return (Reach){min_int(left.characters, right.characters), left.can_end && right.can_end};
}

bool is_longest(const Parser *parser, const State *state, const Run *run) {
    Analysis analysis = {&parser->lexer, FUEL};
    for (int32_t i = 0; i < state->item_count; i++) {
        Item item = parser->items.at[state->items_start + i];
        Reach reach = reach_of(&analysis, item.rest, &run->alphabet);
        if (reach.characters > run->count || (reach.can_end && item.origin != OUTSIDE))
            return false;
    }
    return true;
}
