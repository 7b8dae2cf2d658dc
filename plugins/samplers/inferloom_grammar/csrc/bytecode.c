/* Checks and runs the instructions that _bytecode.py writes. */
#include "lexer.h"

enum { LOAD_PASSES = 16 }; /* loading gets the work of this many passes on top of its budget */

static bool within(int64_t value, int64_t end) {
    return 0 <= value && value < end;
}

static bool is_valid_instruction(const Bytecode *bytecode, int32_t index) {
    Instruction in = bytecode->code[index];
    switch (in.op) {
    case OP_NOTHING:
    case OP_EMPTY:
        return true;
    case OP_BYTES:
        return in.a >= 0 && in.a + 32LL <= bytecode->data_size;
    case OP_TEXT:
        return in.a >= 0 && in.b >= 0 && (int64_t)in.a + in.b <= bytecode->data_size;
    case OP_SEQUENCE:
    case OP_EITHER:
    case OP_ANY_ORDER:
    case OP_BOTH:
    case OP_SIZED:
    case OP_WITHOUT:
        return within(in.a, index) && within(in.b, index);
    case OP_REPEAT:
        return within(in.a, index) && within(in.b, UNBOUNDED) && in.b <= in.c;
    case OP_NON_ASCII:
        return within(in.a, index);
    case OP_AFTER:
        return within(in.a, index) && within(in.b, FIRST_RULE);
    case OP_MULTIPLE:
        return in.a > 0;
    case OP_CALL:
    case OP_EXTERNAL:
        return within(in.a, bytecode->rule_count);
    case OP_DEFINE:
        return within(in.a, bytecode->rule_count) && within(in.b, index);
    default:
        return false;
    }
}

bool is_valid_bytecode(const Bytecode *bytecode) {
    for (int32_t index = 0; index < bytecode->code_count; index++)
        if (!is_valid_instruction(bytecode, index))
            return false;
    return bytecode->code_count > 0 && within(bytecode->rule_count, bytecode->code_count);
}

static Expr bitmap(Lexer *lexer, const uint8_t *bits) {
    ByteSet bytes = {{0}};
    for (int i = 0; i < 32; i++)
        bytes.bits[i / 8] |= (uint64_t)bits[i] << (i % 8 * 8);
    return one_of(lexer, &bytes);
}

static Expr text(Lexer *lexer, const uint8_t *bytes, int32_t length) {
    Expr expr = EMPTY;
    while (length--) {
        ByteSet byte = {{0}};
        add_byte(&byte, bytes[length]);
        expr = sequence(lexer, one_of(lexer, &byte), expr);
    }
    return expr;
}

/* The results of the earlier instructions are at the bottom of the stack. */
static Expr run(Lexer *lexer, const Bytecode *bytecode, Instruction in, bool *changed) {
    const Expr *results = lexer->stack.at;
    switch (in.op) {
    case OP_EMPTY:
        return EMPTY;
    case OP_BYTES:
        return bitmap(lexer, bytecode->data + in.a);
    case OP_TEXT:
        return text(lexer, bytecode->data + in.a, in.b);
    case OP_SEQUENCE:
        return sequence(lexer, results[in.a], results[in.b]);
    case OP_EITHER:
        return either(lexer, results[in.a], results[in.b]);
    case OP_ANY_ORDER:
        return any_order(lexer, results[in.a], results[in.b]);
    case OP_AFTER:
        return derive(lexer, results[in.a], in.b);
    case OP_REPEAT:
        return repeat(lexer, results[in.a], in.b, in.c);
    case OP_BOTH:
    case OP_SIZED:
    case OP_WITHOUT:
        return resolve(lexer, combine(lexer, in.op, results[in.a], results[in.b]));
    case OP_MULTIPLE:
        return multiple(lexer, in.a, 0);
    case OP_NON_ASCII:
        node_of(lexer, results[in.a])->matches_non_ascii = true;
        return results[in.a];
    case OP_EXTERNAL:
        lexer->rules.at[in.a].length = 1;
        return call(lexer, in.a);
    case OP_DEFINE: {
        Rule rule = {results[in.b], node_of(lexer, results[in.b])->length};
        *changed |= rule.length != lexer->rules.at[in.a].length;
        lexer->rules.at[in.a] = rule;
        return call(lexer, in.a);
    }
    case OP_CALL:
        return call(lexer, in.a);
    default:
        return NOTHING;
    }
}

Expr load_bytecode(Lexer *lexer, const Bytecode *bytecode) {
    init_lexer(lexer);
    for (int byte = 255; byte >= 0; byte--) {
        uint8_t byte_class = lexer->byte_class[byte] = bytecode->byte_class[byte];
        lexer->class_byte[byte_class] = (uint8_t)byte;
        lexer->class_count = max_int(lexer->class_count, byte_class + 1);
    }
    for (int32_t rule = 0; rule < bytecode->rule_count; rule++)
        PUSH(lexer->budget, lexer->rules, (Rule){NOTHING, NO_MATCH});

    lexer->budget->work_left += LOAD_PASSES * (2LL * bytecode->code_count + bytecode->data_size);

    /* Rules start out matching nothing, and each pass finds more or shorter matches. So a rule
       that can never end stays NOTHING, and so does every expression that depends on it. */
    for (bool changed = true; changed;) {
        changed = false;
        lexer->stack.count = 0;
        spend(lexer->budget, bytecode->code_count);
        for (int32_t index = 0; index < bytecode->code_count; index++) {
            Expr result = run(lexer, bytecode, bytecode->code[index], &changed);
            PUSH(lexer->budget, lexer->stack, result);
        }
    }
    return lexer->stack.at[bytecode->code_count - 1];
}
