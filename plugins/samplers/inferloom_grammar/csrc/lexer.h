/* The lexer: regular expressions over bytes and calls of rules, and their derivatives.

   The (Brzozowski) derivative of an expression by a symbol matches what may follow that symbol.
   Expressions are interned, so they are the states of a DFA that is built only as far as it is
   used. Every expression but NOTHING matches some text, so no state is a dead end. */
#pragma once

#include "storage.h"

typedef int32_t Expr;

enum { NOTHING, EMPTY };

enum {
    UNBOUNDED = INT32_MAX,
    MAX_LENGTH = 1 << 30, /* lengths saturate here */
    FIRST_RULE = 256,     /* symbols are the bytes, then the rules */
    MAX_DEPTH = 1000,
    UNRESOLVED = -1, /* as a length: `resolve` has not looked for a match yet */
    NO_MATCH = -2,   /* as a length: there is no match */
};

/* The same numbers as `Op` in _expressions.py. */
typedef enum {
    OP_NOTHING,
    OP_EMPTY,
    OP_BYTES, /* one byte of a set */
    OP_SEQUENCE,
    OP_EITHER,
    OP_REPEAT,
    OP_CALL,      /* a rule, which the parser matches */
    OP_BOTH,      /* intersection */
    OP_SIZED,     /* BOTH, where `right` only counts the characters that `left` is made of */
    OP_WITHOUT,   /* difference */
    OP_MULTIPLE,  /* digits that make a multiple of a number */
    OP_ANY_ORDER, /* each leaf of a tree of these once, in any order */
    /* The rest are instructions only, never nodes. */
    OP_TEXT,      /* a literal */
    OP_NON_ASCII, /* sets `matches_non_ascii` on its operand */
    OP_AFTER,     /* what may follow a given first byte */
    OP_DEFINE,    /* gives a rule its body, and calls it */
    OP_EXTERNAL,  /* calls a rule without a body, which only `resume` completes: a token item */
} Op;

typedef struct {
    ByteSet first; /* holds every byte that a match can start with */
    Expr left, right;
    int32_t low, high; /* REPEAT: bounds. CALL: rule and length. MULTIPLE: remainder and divisor. */

    /* The length of a short match, not always the shortest. If not 0, some derivative has less. */
    int32_t length;

    int32_t visit; /* the last traversal that saw this node */
    uint8_t op;
    bool starts_with_call;
    bool is_infinite;       /* false only if it is certain to have finitely many matches */
    bool has_far_bound;     /* a bound of a repetition that no single token can reach */
    bool matches_non_ascii; /* it matches any one character beyond ASCII, and nothing else */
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
} Bytecode;

typedef struct {
    Expr expr;
    int32_t tried; /* byte classes tried so far; each comes up twice */
} SearchEntry;

typedef struct {
    Budget *budget;
    int32_t longest_token; /* the bytes in the longest token */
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
    VECTOR(SearchEntry) path;
} Lexer;

/* Valid until the next expression is made. */
static inline Node *node_of(const Lexer *lexer, Expr expr) {
    return &lexer->nodes.at[expr];
}

static inline bool is_nullable(const Lexer *lexer, Expr expr) {
    return node_of(lexer, expr)->length == 0;
}

static inline int32_t capped(int64_t length) {
    return length < MAX_LENGTH ? (int32_t)length : MAX_LENGTH;
}

/* expressions.c */
void init_lexer(Lexer *lexer);
void free_lexer(Lexer *lexer);
Expr one_of(Lexer *lexer, const ByteSet *bytes);
Expr sequence(Lexer *lexer, Expr left, Expr right);
Expr either(Lexer *lexer, Expr left, Expr right);
Expr any_order(Lexer *lexer, Expr left, Expr right);
Expr repeat(Lexer *lexer, Expr body, int32_t low, int32_t high);
Expr call(Lexer *lexer, int32_t rule);
Expr multiple(Lexer *lexer, int32_t divisor, int32_t remainder);
/* BOTH, SIZED or WITHOUT. It may match nothing, so pass it through `resolve` before any use. */
Expr combine(Lexer *lexer, Op op, Expr left, Expr right);
/* This expression without its far bounds. Both allow the same next tokens. */
Expr relax(Lexer *lexer, Expr expr);

/* derivatives.c */
Expr derive(Lexer *lexer, Expr expr, int32_t symbol);
/* The expression itself, or NOTHING if it has no match. */
Expr resolve(Lexer *lexer, Expr expr);
/* Push on `stack` the rules that a match can start with. */
void push_first_rules(Lexer *lexer, Expr expr);

/* bytecode.c */
bool is_valid_bytecode(const Bytecode *bytecode);
/* Returns the expression of the last instruction. */
Expr load_bytecode(Lexer *lexer, const Bytecode *bytecode);
