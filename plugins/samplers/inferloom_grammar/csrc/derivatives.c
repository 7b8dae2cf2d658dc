/* Derivatives, and the search that tells whether an intersection or a difference has a match.

   Long sequences and lists of alternatives lean to the right and are followed in a loop, so the
   recursion is only as deep as the grammar's nesting. */
#include "lexer.h"

#include <stdlib.h>

enum { FEW_ALTERNATIVES = 16 }; /* up to this many are compared pairwise */

static void descend(Lexer *lexer) {
    if (++lexer->depth > MAX_DEPTH)
        fail(lexer->budget, TOO_DEEP);
}

static bool may_start_with(const Node *node, int32_t symbol) {
    return symbol < FIRST_RULE ? has_byte(&node->first, symbol) : node->starts_with_call;
}

static int compare_exprs(const void *a, const void *b) {
    return *(const Expr *)a - *(const Expr *)b;
}

/* Whether the two differ only in the bounds of a last repetition, with `outer`'s the wider. */
static bool covers(const Lexer *lexer, Expr outer, Expr inner) {
    const Node *a = node_of(lexer, outer), *b = node_of(lexer, inner);
    if (a->op == OP_SEQUENCE && b->op == OP_SEQUENCE && a->left == b->left) {
        a = node_of(lexer, a->right);
        b = node_of(lexer, b->right);
    }
    return a != b && a->op == OP_REPEAT && b->op == OP_REPEAT && a->left == b->left &&
           a->low <= b->low && a->high >= b->high;
}

/* Under (\S+\s*){0,100}, one text can be read as few repetitions or as many. Keeping only the
   reading with the most repetitions left makes a mask about ten times as quick. */
static void drop_covered(const Lexer *lexer, Expr *parts, int32_t count) {
    for (int32_t i = 0; i < count; i++)
        for (int32_t j = 0; j < count; j++)
            if (covers(lexer, parts[j], parts[i]))
                parts[i] = NOTHING;
}

/* Pops the alternatives above `base` and joins them in a fixed order, without repeats. That is
   what keeps the number of derivatives finite. */
static Expr pop_alternatives(Lexer *lexer, int32_t base) {
    if (lexer->stack.count <= base + 1)
        return lexer->stack.count == base ? NOTHING : lexer->stack.at[--lexer->stack.count];
    for (int32_t i = base; i < lexer->stack.count; i++) {
        const Node *node = node_of(lexer, lexer->stack.at[i]);
        if (node->op == OP_EITHER) {
            spend(lexer->budget, 1);
            lexer->stack.at[i] = node->left;
            PUSH(lexer->budget, lexer->stack, node->right);
        }
    }
    Expr *parts = lexer->stack.at + base, joined = NOTHING;
    int32_t count = lexer->stack.count - base;
    if (count <= FEW_ALTERNATIVES)
        drop_covered(lexer, parts, count);
    qsort(parts, (size_t)count, sizeof(Expr), compare_exprs);
    for (int32_t i = 0; i < count; i++)
        if (i == 0 || parts[i] != parts[i - 1])
            joined = either(lexer, parts[i], joined);
    lexer->stack.count = base;
    return joined;
}

static Expr derive_list(Lexer *lexer, Expr expr, int32_t symbol) {
    int32_t base = lexer->stack.count;
    while (may_start_with(node_of(lexer, expr), symbol)) {
        spend(lexer->budget, 1);
        const Node *node = node_of(lexer, expr);
        Expr left = node->left, right = node->right, part;
        if (node->op == OP_SEQUENCE) {
            part = sequence(lexer, derive(lexer, left, symbol), right);
            expr = is_nullable(lexer, left) ? right : NOTHING;
        } else if (node->op == OP_EITHER) {
            part = derive(lexer, left, symbol);
            expr = right;
        } else {
            part = derive(lexer, expr, symbol);
            expr = NOTHING;
        }
        if (part != NOTHING)
            PUSH(lexer->budget, lexer->stack, part);
    }
    return pop_alternatives(lexer, base);
}

/* For each leaf that can come first, pushes its derivative and then the tree without it. */
static void push_first_leaves(Lexer *lexer, Expr tree, int32_t symbol) {
    Node node = *node_of(lexer, tree);
    if (!may_start_with(&node, symbol))
        return;
    if (node.op != OP_ANY_ORDER) {
        Expr derivative = derive(lexer, tree, symbol);
        PUSH(lexer->budget, lexer->stack, derivative);
        PUSH(lexer->budget, lexer->stack, EMPTY);
        return;
    }
    descend(lexer);
    int32_t base = lexer->stack.count;
    push_first_leaves(lexer, node.left, symbol);
    int32_t from_right = lexer->stack.count;
    push_first_leaves(lexer, node.right, symbol);
    for (int32_t i = base + 1; i < lexer->stack.count; i += 2) {
        Expr rest = lexer->stack.at[i];
        lexer->stack.at[i] =
            i < from_right ? any_order(lexer, rest, node.right) : any_order(lexer, node.left, rest);
    }
    lexer->depth--;
}

/* The 2^n subsets of n leaves become states only as a text reaches them. */
static Expr derive_any_order(Lexer *lexer, Expr tree, int32_t symbol) {
    int32_t base = lexer->stack.count, kept = base;
    push_first_leaves(lexer, tree, symbol);
    for (int32_t i = base; i < lexer->stack.count; i += 2) {
        Expr part = sequence(lexer, lexer->stack.at[i], lexer->stack.at[i + 1]);
        if (part != NOTHING)
            lexer->stack.at[kept++] = part;
    }
    lexer->stack.count = kept;
    return pop_alternatives(lexer, base);
}

static Expr derive_combination(Lexer *lexer, Expr expr, int32_t byte) {
    Node node = *node_of(lexer, expr);
    Expr left = derive(lexer, node.left, byte);
    return combine(lexer, node.op, left, derive(lexer, node.right, byte));
}

static Expr derive_uncached(Lexer *lexer, Expr expr, int32_t symbol) {
    Node node = *node_of(lexer, expr);
    switch (node.op) {
    case OP_SEQUENCE:
    case OP_EITHER:
        return derive_list(lexer, expr, symbol);
    case OP_ANY_ORDER:
        return derive_any_order(lexer, expr, symbol);
    case OP_REPEAT: {
        int32_t high = node.high == UNBOUNDED ? UNBOUNDED : node.high - 1;
        Expr rest = repeat(lexer, node.left, max_int(node.low - 1, 0), high);
        return sequence(lexer, derive(lexer, node.left, symbol), rest);
    }
    case OP_MULTIPLE:
        if (symbol < '0')
            return expr;
        return multiple(lexer, node.high, (int32_t)((node.low * 10LL + symbol - '0') % node.high));
    default:
        return resolve(lexer, derive_combination(lexer, expr, symbol));
    }
}

Expr derive(Lexer *lexer, Expr expr, int32_t symbol) {
    const Node *node = node_of(lexer, expr);
    if (!may_start_with(node, symbol))
        return NOTHING;
    if (node->op == OP_BYTES)
        return EMPTY;
    if (node->op == OP_CALL)
        return node->low == symbol - FIRST_RULE ? EMPTY : NOTHING;
    if (node->op == OP_SEQUENCE && node_of(lexer, node->left)->op == OP_BYTES)
        return node->right;

    int32_t key[] = {expr, symbol < FIRST_RULE ? lexer->byte_class[symbol] : symbol};
    int32_t known = find_key(&lexer->derivative_keys, key, WORDS(key));
    if (known >= 0)
        return lexer->derivatives.at[known];
    descend(lexer);
    Expr derivative = derive_uncached(lexer, expr, symbol);
    lexer->depth--;
    RESERVE(lexer->budget, lexer->derivatives, 1);
    /* A search inside `derive_uncached` may have stored this derivative already. */
    if (intern(lexer->budget, &lexer->derivative_keys, key, WORDS(key)) == lexer->derivatives.count)
        PUSH(lexer->budget, lexer->derivatives, derivative);
    return derivative;
}

/* A guess at how far a combination is from a match, to steer the search. */
static int64_t estimate(const Lexer *lexer, Expr expr) {
    const Node *node = node_of(lexer, expr);
    if (node->length != UNRESOLVED)
        return node->length;
    int64_t right = node->op == OP_WITHOUT ? 0 : node_of(lexer, node->right)->length;
    return node_of(lexer, node->left)->length + right;
}

/* The next derivative to try from the end of the path: first those that get nearer, then all. */
static Expr next_to_try(Lexer *lexer, int32_t visit) {
    int32_t top = lexer->path.count - 1, classes = lexer->class_count;
    Expr expr = lexer->path.at[top].expr;
    while (lexer->path.at[top].tried < 2 * classes) {
        int32_t tried = lexer->path.at[top].tried++, byte = lexer->class_byte[tried % classes];
        if (!has_byte(&node_of(lexer, expr)->first, byte))
            continue;
        spend(lexer->budget, 1);
        Expr next = derive_combination(lexer, expr, byte);
        const Node *node = node_of(lexer, next);
        if (node->length == NO_MATCH || node->visit == visit)
            continue;
        if (tried >= classes || node->length == 0 || estimate(lexer, next) < estimate(lexer, expr))
            return next;
    }
    return NOTHING;
}

/* Searches the derivatives depth first for one that matches. If there is one, every expression on
   the path to it gets its length. If not, every expression that was visited has no match. */
static void search(Lexer *lexer, Expr start) {
    int32_t visit = ++lexer->visit, path_base = lexer->path.count, seen_base = lexer->stack.count;
    Expr next = start;
    do {
        if (next == NOTHING) {
            lexer->path.count--;
        } else {
            node_of(lexer, next)->visit = visit;
            PUSH(lexer->budget, lexer->stack, next);
            PUSH(lexer->budget, lexer->path, (SearchEntry){next, 0});
        }
        next = lexer->path.count > path_base ? next_to_try(lexer, visit) : NOTHING;
    } while (lexer->path.count > path_base && node_of(lexer, next)->length < 0);

    if (next == NOTHING)
        for (int32_t i = seen_base; i < lexer->stack.count; i++)
            node_of(lexer, lexer->stack.at[i])->length = NO_MATCH;
    while (lexer->path.count > path_base) {
        Expr before = lexer->path.at[--lexer->path.count].expr;
        if (node_of(lexer, before)->length == UNRESOLVED)
            node_of(lexer, before)->length = capped(node_of(lexer, next)->length + 1);
        next = before;
    }
    lexer->stack.count = seen_base;
}

Expr resolve(Lexer *lexer, Expr expr) {
    if (node_of(lexer, expr)->length == UNRESOLVED)
        search(lexer, expr);
    return node_of(lexer, expr)->length == NO_MATCH ? NOTHING : expr;
}

static void visit_first_rules(Lexer *lexer, Expr expr) {
    descend(lexer);
    for (Node *node = node_of(lexer, expr); node->starts_with_call && node->visit != lexer->visit;
         node = node_of(lexer, node->right)) {
        spend(lexer->budget, 1);
        node->visit = lexer->visit;
        if (node->op == OP_CALL)
            PUSH(lexer->budget, lexer->stack, node->low);
        else
            visit_first_rules(lexer, node->left);
        if (node->op == OP_SEQUENCE && !is_nullable(lexer, node->left))
            break;
    }
    lexer->depth--;
}

void push_first_rules(Lexer *lexer, Expr expr) {
    lexer->visit++;
    visit_first_rules(lexer, expr);
}
