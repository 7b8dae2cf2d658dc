/* Checks and runs the instructions that _program.py writes. */
#include "lexer.h"

enum { PASSES = 16 }; /* that loading may take, besides the usual budget */

static bool within(int64_t value, int64_t end) {
    return 0 <= value && value < end;
}

static bool is_sound_instruction(const Program *program, int32_t index) {
    Instruction in = program->code[index];
    switch (in.op) {
    case OP_NOTHING:
    case OP_EMPTY:
        return true;
    case OP_BYTES:
        return in.a >= 0 && in.a + 32LL <= program->data_size;
    case OP_TEXT:
        return in.a >= 0 && in.b >= 0 && (int64_t)in.a + in.b <= program->data_size;
    case OP_SEQUENCE:
    case OP_EITHER:
    case OP_BOTH:
    case OP_SIZED:
    case OP_WITHOUT:
        return within(in.a, index) && within(in.b, index);
    case OP_REPEAT:
        return within(in.a, index) && within(in.b, UNBOUNDED) && in.b <= in.c;
    case OP_WIDE:
        return within(in.a, index);
    case OP_MULTIPLE:
        return in.a > 0;
    case OP_CALL:
    case OP_EXTERNAL:
        return within(in.a, program->rule_count);
    case OP_DEFINE:
        return within(in.a, program->rule_count) && within(in.b, index);
    default:
        return false;
    }
}

bool is_sound(const Program *program) {
    for (int32_t index = 0; index < program->code_count; index++)
        if (!is_sound_instruction(program, index))
            return false;
    return program->code_count > 0 && within(program->rule_count, program->code_count);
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
static Expr run(Lexer *lexer, const Program *program, Instruction in, bool *changed) {
    const Expr *results = lexer->stack.at;
    switch (in.op) {
    case OP_EMPTY:
        return EMPTY;
    case OP_BYTES:
        return bitmap(lexer, program->data + in.a);
    case OP_TEXT:
        return text(lexer, program->data + in.a, in.b);
    case OP_SEQUENCE:
        return sequence(lexer, results[in.a], results[in.b]);
    case OP_EITHER:
        return either(lexer, results[in.a], results[in.b]);
    case OP_REPEAT:
        return repeat(lexer, results[in.a], in.b, in.c);
    case OP_BOTH:
    case OP_SIZED:
    case OP_WITHOUT:
        return settle(lexer, combine(lexer, in.op, results[in.a], results[in.b]));
    case OP_MULTIPLE:
        return multiple(lexer, in.a, 0);
    case OP_WIDE:
        node_of(lexer, results[in.a])->is_wide = true;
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

Expr load_program(Lexer *lexer, const Program *program) {
    start_lexer(lexer);
    for (int byte = 255; byte >= 0; byte--) {
        uint8_t byte_class = lexer->byte_class[byte] = program->byte_class[byte];
        lexer->class_byte[byte_class] = (uint8_t)byte;
        lexer->class_count = most(lexer->class_count, byte_class + 1);
    }
    for (int32_t rule = 0; rule < program->rule_count; rule++)
        PUSH(lexer->budget, lexer->rules, (Rule){NOTHING, NEVER});

    lexer->budget->work_left += PASSES * (2LL * program->code_count + program->data_size);

    /* Rules start out matching nothing, and each pass finds more or shorter matches. So a rule
       that can never end stays NOTHING, and takes with it whatever needs it. */
    for (bool changed = true; changed;) {
        changed = false;
        lexer->stack.count = 0;
        spend(lexer->budget, program->code_count);
        for (int32_t index = 0; index < program->code_count; index++) {
            Expr result = run(lexer, program, program->code[index], &changed);
            PUSH(lexer->budget, lexer->stack, result);
        }
    }
    return lexer->stack.at[program->code_count - 1];
}
