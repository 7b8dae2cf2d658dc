/* Interned expressions. Each constructor simplifies, and works out what the node can start with. */
#include "lexer.h"

#include <stdlib.h>

/* A repetition that is being counted down is near the root of an expression, so stop here. */
enum { RELAX_DEPTH = 6 };

/* Finds or adds the node. A new one is returned through `fresh`, for the caller to fill in. */
static Expr make(Lexer *lexer, Op op, Expr left, Expr right, int32_t low, int32_t high,
                 Node **fresh) {
    int32_t key[] = {op, left, right, low, high};
    spend(lexer->budget, 1);
    RESERVE(lexer->budget, lexer->nodes, 1);
    Expr expr = intern(lexer->budget, &lexer->node_keys, key, WORDS(key));
    *fresh = NULL;
    if (expr == lexer->nodes.count) {
        *fresh = &lexer->nodes.at[lexer->nodes.count++];
        **fresh = (Node){.op = op, .left = left, .right = right, .low = low, .high = high};
    }
    return expr;
}

static void may_start_like(Node *node, const Node *part) {
    add_bytes(&node->first, &part->first);
    node->starts_with_call |= part->starts_with_call;
}

static void inherit_flags(Node *node, const Node *part) {
    node->is_infinite |= part->is_infinite;
    node->has_far_bound |= part->has_far_bound;
}

void init_lexer(Lexer *lexer) {
    Node *node;
    make(lexer, OP_NOTHING, 0, 0, 0, 0, &node);
    node->length = NO_MATCH;
    make(lexer, OP_EMPTY, 0, 0, 0, 0, &node);
}

void free_lexer(Lexer *lexer) {
    free(lexer->rules.at);
    free_interner(&lexer->node_keys);
    free(lexer->nodes.at);
    free_interner(&lexer->derivative_keys);
    free(lexer->derivatives.at);
    free(lexer->stack.at);
    free(lexer->path.at);
}

Expr one_of(Lexer *lexer, const ByteSet *bytes) {
    if (no_bytes(bytes))
        return NOTHING;
    int32_t key[WORDS(ByteSet)]; /* longer than any other node's key, so it needs no op */
    memcpy(key, bytes, sizeof key);
    RESERVE(lexer->budget, lexer->nodes, 1);
    Expr expr = intern(lexer->budget, &lexer->node_keys, key, WORDS(key));
    if (expr == lexer->nodes.count)
        PUSH(lexer->budget, lexer->nodes, (Node){.op = OP_BYTES, .first = *bytes, .length = 1});
    return expr;
}

Expr sequence(Lexer *lexer, Expr left, Expr right) {
    if (left == NOTHING || right == NOTHING)
        return NOTHING;
    if (left == EMPTY || right == EMPTY)
        return left == EMPTY ? right : left;
    Node *node;
    Expr expr = make(lexer, OP_SEQUENCE, left, right, 0, 0, &node);
    if (node) {
        const Node *head = node_of(lexer, left), *tail = node_of(lexer, right);
        node->length = capped((int64_t)head->length + tail->length);
        may_start_like(node, head);
        if (head->length == 0)
            may_start_like(node, tail);
        inherit_flags(node, head);
        inherit_flags(node, tail);
    }
    return expr;
}

Expr either(Lexer *lexer, Expr left, Expr right) {
    if (left == NOTHING || left == right)
        return right;
    if (right == NOTHING)
        return left;
    Node *node;
    Expr expr = make(lexer, OP_EITHER, left, right, 0, 0, &node);
    if (node) {
        const Node *one = node_of(lexer, left), *other = node_of(lexer, right);
        node->length = min_int(one->length, other->length);
        may_start_like(node, one);
        may_start_like(node, other);
        inherit_flags(node, one);
        inherit_flags(node, other);
    }
    return expr;
}

Expr any_order(Lexer *lexer, Expr left, Expr right) {
    if (left == NOTHING || right == NOTHING)
        return NOTHING;
    if (left == EMPTY || right == EMPTY)
        return left == EMPTY ? right : left;
    Node *node;
    Expr expr = make(lexer, OP_ANY_ORDER, left, right, 0, 0, &node);
    if (node) {
        const Node *one = node_of(lexer, left), *other = node_of(lexer, right);
        node->length = capped((int64_t)one->length + other->length);
        node->is_infinite = one->is_infinite || other->is_infinite;
        may_start_like(node, one);
        may_start_like(node, other);
    }
    return expr;
}

static bool is_far(const Lexer *lexer, int32_t low, int32_t high) {
    return high == UNBOUNDED ? low > lexer->longest_token + 1 : high > lexer->longest_token;
}

Expr repeat(Lexer *lexer, Expr body, int32_t low, int32_t high) {
    if (body == NOTHING)
        return low ? NOTHING : EMPTY;
    if (body == EMPTY || high == 0)
        return EMPTY;
    if (is_nullable(lexer, body))
        low = 0;
    Node *node;
    Expr expr = make(lexer, OP_REPEAT, body, 0, low, high, &node);
    if (node) {
        const Node *part = node_of(lexer, body);
        node->length = capped((int64_t)low * part->length);
        node->is_infinite = high == UNBOUNDED;
        node->has_far_bound = is_far(lexer, low, high);
        may_start_like(node, part);
        inherit_flags(node, part);
    }
    return expr;
}

Expr call(Lexer *lexer, int32_t rule) {
    int32_t length = lexer->rules.at[rule].length;
    if (length == NO_MATCH)
        return NOTHING;
    Node *node;
    Expr expr = make(lexer, OP_CALL, 0, 0, rule, length, &node);
    if (node) {
        node->length = length;
        node->starts_with_call = node->is_infinite = true;
    }
    return expr;
}

/* Digits that, read as one whole number, leave no remainder. Signs and points are passed over. */
Expr multiple(Lexer *lexer, int32_t divisor, int32_t remainder) {
    Node *node;
    Expr expr = make(lexer, OP_MULTIPLE, 0, 0, remainder, divisor, &node);
    if (node) {
        for (const char *byte = "-.0123456789"; *byte; byte++)
            add_byte(&node->first, *byte);
        node->is_infinite = true;
        int64_t shifted = remainder;
        for (int64_t span = 1; (divisor - shifted) % divisor >= span; span *= 10) {
            shifted = shifted * 10 % divisor;
            node->length++;
        }
    }
    return expr;
}

Expr combine(Lexer *lexer, Op op, Expr left, Expr right) {
    bool excludes = op == OP_WITHOUT;
    if (left == NOTHING || right == NOTHING)
        return excludes ? left : NOTHING;
    if (left == right)
        return excludes ? NOTHING : left;
    const Node *size = node_of(lexer, right);
    if (op == OP_SIZED && size->op == OP_REPEAT && size->low == 0 && size->high == UNBOUNDED)
        return left;
    Node *node;
    Expr expr = make(lexer, op, left, right, 0, 0, &node);
    if (node) {
        const Node *one = node_of(lexer, left), *other = node_of(lexer, right);
        node->first = excludes ? one->first : common_bytes(one->first, &other->first);
        node->length = one->length == 0 && (other->length == 0) != excludes ? 0 : UNRESOLVED;
        node->is_infinite = one->is_infinite;
    }
    return expr;
}

static Expr relax_within(Lexer *lexer, Expr expr, int depth) {
    Node node = *node_of(lexer, expr);
    if (!node.has_far_bound || depth == 0)
        return expr;
    Expr left = relax_within(lexer, node.left, depth - 1);
    if (node.op == OP_REPEAT) {
        if (is_far(lexer, node.low, node.high))
            return repeat(lexer, left, min_int(node.low, lexer->longest_token + 1), UNBOUNDED);
        return repeat(lexer, left, node.low, node.high);
    }
    Expr right = relax_within(lexer, node.right, depth - 1);
    return node.op == OP_SEQUENCE ? sequence(lexer, left, right) : either(lexer, left, right);
}

Expr relax(Lexer *lexer, Expr expr) {
    return relax_within(lexer, expr, RELAX_DEPTH);
}
