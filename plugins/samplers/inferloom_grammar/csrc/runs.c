#include "runs.h"

enum {
    SMALLEST_ALPHABET = 24, /* with fewer characters, the walk itself is short */
    FUEL = 1000,            /* nodes to look at; giving up costs only speed */
};

typedef struct {
    const Lexer *lexer;
    int32_t fuel;
} Look;

static const Run NO_RUN = {0};

/* Characters that are each a whole match. */
static Alphabet single_characters(Look *look, Expr expr) {
    const Node *node = node_of(look->lexer, expr);
    Alphabet found = {{0}};
    if (node->is_wide)
        return BEYOND_ASCII;
    if (node->op == OP_BYTES)
        return (Alphabet){{node->first.bits[0], node->first.bits[1]}};
    if (node->op == OP_EITHER && look->fuel-- > 0) {
        found = single_characters(look, node->left);
        Alphabet more = single_characters(look, node->right);
        add_bytes(&found, &more);
    }
    return found;
}

static Run better(Run a, Run b) {
    int a_worth = count_bytes(&a.alphabet) * least(a.count, SHORT_TOKEN);
    int b_worth = count_bytes(&b.alphabet) * least(b.count, SHORT_TOKEN);
    return a_worth > b_worth || (a_worth == b_worth && a.count >= b.count) ? a : b;
}

static Run run_of(Look *look, Expr expr);

static Run run_of_sequence(Look *look, const Node *node) {
    Run head = run_of(look, node->left);
    head.tail = capped((int64_t)head.tail + node_of(look->lexer, node->right)->length);
    if (is_nullable(look->lexer, node->left))
        return better(head, run_of(look, node->right));
    Alphabet opening = single_characters(look, node->left);
    if (no_bytes(&opening))
        return head;
    Run rest = run_of(look, node->right);
    rest.alphabet = common_bytes(rest.alphabet, &opening);
    rest.count += rest.count != UNBOUNDED;
    rest.tail = capped(rest.tail + 1);
    return better(head, rest);
}

/* An endless run can be drawn out to any length that the size asks for. */
static Run run_of_sized(Look *look, const Node *node) {
    const Node *size = node_of(look->lexer, node->right);
    Run run = run_of(look, node->left);
    if (run.count != UNBOUNDED || size->op != OP_REPEAT || run.tail >= size->high)
        return NO_RUN;
    return (Run){run.alphabet, size->high == UNBOUNDED ? UNBOUNDED : size->high - run.tail, FAR};
}

static Run run_of(Look *look, Expr expr) {
    const Node *node = node_of(look->lexer, expr);
    if (count_bytes(&node->first) < SMALLEST_ALPHABET || look->fuel-- <= 0)
        return NO_RUN;
    switch (node->op) {
    case OP_REPEAT: {
        Run run = {single_characters(look, node->left), node->high, node->length};
        if (node->high > 1 && !no_bytes(&run.alphabet))
            return run;
        Run inner = run_of(look, node->left);
        inner.tail = capped((int64_t)inner.tail + node->length);
        return better(run, inner);
    }
    case OP_SEQUENCE:
        return run_of_sequence(look, node);
    case OP_EITHER:
        return better(run_of(look, node->left), run_of(look, node->right));
    case OP_SIZED:
        return run_of_sized(look, node);
    case OP_WITHOUT: { /* an endless run can outgrow any finite set of exceptions */
        Run run = run_of(look, node->left);
        run.tail = FAR;
        bool outgrows = run.count == UNBOUNDED && !node_of(look->lexer, node->right)->is_infinite;
        return outgrows ? run : NO_RUN;
    }
    default:
        return NO_RUN;
    }
}

Run find_run(const Parser *parser, const State *state) {
    Look look = {&parser->lexer, FUEL};
    Run best = NO_RUN;
    for (int32_t i = 0; i < state->item_count && !state->skips_space; i++)
        best = better(best, run_of(&look, parser->items.at[state->items_start + i].rest));
    return count_bytes(&best.alphabet) >= SMALLEST_ALPHABET ? best : NO_RUN;
}

/* An upper bound on the text of one alphabet that an expression can take. */
typedef struct {
    int32_t characters;
    bool can_end;
} Reach;

static Reach reach_of(Look *look, Expr expr, const Alphabet *alphabet) {
    const Node *node = node_of(look->lexer, expr);
    ByteSet starts = common_bytes(node->first, alphabet);
    if (node->starts_with_call || look->fuel-- <= 0)
        return (Reach){FAR, true};
    if (node->is_wide)
        return (Reach){!no_bytes(&starts), !no_bytes(&starts)};
    if (no_bytes(&starts))
        return (Reach){0, node->length == 0};
    if (node->op == OP_BYTES) /* after a lead byte, the count of characters is lost */
        return (Reach){starts.bits[3] ? FAR : 1, true};
    if (node->op == OP_MULTIPLE)
        return (Reach){FAR, true};

    Reach left = reach_of(look, node->left, alphabet);
    if (node->op == OP_REPEAT)
        return (Reach){capped((int64_t)left.characters * node->high), true};
    if (node->op == OP_WITHOUT || (node->op == OP_SEQUENCE && !left.can_end))
        return left;
    Reach right = reach_of(look, node->right, alphabet);
    if (node->op == OP_SEQUENCE)
        return (Reach){capped((int64_t)left.characters + right.characters), right.can_end};
    if (node->op == OP_EITHER)
        return (Reach){most(left.characters, right.characters), left.can_end || right.can_end};
    return (Reach){least(left.characters, right.characters), left.can_end && right.can_end};
}

bool is_longest(const Parser *parser, const State *state, const Run *run) {
    Look look = {&parser->lexer, FUEL};
    for (int32_t i = 0; i < state->item_count; i++) {
        Item item = parser->items.at[state->items_start + i];
        Reach reach = reach_of(&look, item.rest, &run->alphabet);
        if (reach.characters > run->count || (reach.can_end && item.origin != OUTSIDE))
            return false;
    }
    return true;
}
