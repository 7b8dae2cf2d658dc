/* The lexer: regular expressions over bytes and calls of rules, and their derivatives.

   The derivative of an expression by a symbol matches what may follow that symbol. Expressions
   are interned, so they are the states of a DFA that is built only as far as it is used.
   Every expression but NOTHING matches some text, so no state is a dead end. */
#pragma once

#include "storage.h"

typedef int32_t Expr;

enum { NOTHING, EMPTY };

enum {
    UNBOUNDED = INT32_MAX,
    FAR = 1 << 30,    /* lengths stop growing here */
    FIRST_RULE = 256, /* symbols are the bytes, then the rules */
    MAX_DEPTH = 1000,
    UNSETTLED = -1, /* as a length: not searched yet */
    NEVER = -2,     /* as a length: there is no match */
};

/* The same numbers as `Op` in _expressions.py. */
typedef enum {
    OP_NOTHING,
    OP_EMPTY,
    OP_BYTES,
    OP_SEQUENCE,
    OP_EITHER,
    OP_REPEAT,
    OP_CALL,
    OP_BOTH,
    OP_SIZED, /* BOTH, where `right` only counts the characters that `left` is made of */
    OP_WITHOUT,
    OP_MULTIPLE,
    /* The rest are instructions only, never nodes. */
    OP_TEXT,
    OP_WIDE,
    OP_DEFINE,
    OP_EXTERNAL,
    OP_COUNT,
} Op;

typedef struct {
    ByteSet first; /* holds every byte that a match can start with */
    Expr left, right;
    int32_t low, high; /* REPEAT: the bounds. CALL: the rule. MULTIPLE: remainder and divisor. */

    /* The bytes in some short match. Unless it is 0, some derivative has a smaller one. */
    int32_t length;

    int32_t visit;
    uint8_t op;
    bool starts_with_call;
    bool is_infinite;
    bool has_far_bound; /* one that no single token can reach */
    bool is_wide;       /* it matches every character beyond ASCII */
} Node;

typedef struct {
    Expr body;
    int32_t length;
} Rule;

typedef struct {
    int32_t op, a, b, c;
} Instruction;

typedef struct {
    const Instruction *code;
    int32_t code_count;
    const uint8_t *data;
    int32_t data_size;
    const uint8_t *byte_class; /* 256 entries; bytes of one class behave alike everywhere */
    int32_t rule_count;
} Program;

typedef struct {
    Expr expr;
    int32_t tried;
} SearchStep;

typedef struct {
    Budget *budget;
    int32_t horizon; /* the bytes in the longest token */
    int32_t class_count;
    uint8_t byte_class[256];
    uint8_t class_byte[256]; /* one member of each class */
    VECTOR(Rule) rules;

    Interner node_keys;
    VECTOR(Node) nodes;
    Interner derivative_keys;
    VECTOR(Expr) derivatives;

    int32_t visit, depth;
    VECTOR(Expr) stack;
    VECTOR(SearchStep) path;
} Lexer;

/* Valid until the next expression is made. */
static inline Node *node_of(const Lexer *lexer, Expr expr) {
    return &lexer->nodes.at[expr];
}

static inline bool is_nullable(const Lexer *lexer, Expr expr) {
    return node_of(lexer, expr)->length == 0;
}

static inline int32_t capped(int64_t length) {
    return length < FAR ? (int32_t)length : FAR;
}

/* expressions.c */
void start_lexer(Lexer *lexer);
void free_lexer(Lexer *lexer);
Expr one_of(Lexer *lexer, const ByteSet *bytes);
Expr sequence(Lexer *lexer, Expr left, Expr right);
Expr either(Lexer *lexer, Expr left, Expr right);
Expr repeat(Lexer *lexer, Expr body, int32_t low, int32_t high);
Expr call(Lexer *lexer, int32_t rule);
Expr multiple(Lexer *lexer, int32_t divisor, int32_t remainder);
/* BOTH, SIZED or WITHOUT. It may match nothing, so pass it through `settle` before any use. */
Expr combine(Lexer *lexer, Op op, Expr left, Expr right);
/* An expression that no single token can tell from this one, with far bounds taken off. */
Expr relax(Lexer *lexer, Expr expr);

/* derivatives.c */
Expr derive(Lexer *lexer, Expr expr, int32_t symbol);
Expr settle(Lexer *lexer, Expr expr);
/* Push on `stack` the rules that a match can start with. */
void push_first_rules(Lexer *lexer, Expr expr);

/* program.c */
bool is_sound(const Program *program);
/* Returns the expression of the last instruction. */
Expr load_program(Lexer *lexer, const Program *program);
