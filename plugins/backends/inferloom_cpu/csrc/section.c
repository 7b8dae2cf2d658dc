/* Checks instructions once, so that running them can stay within memory without looking. */
#include <limits.h>
#include <stdlib.h>

#include "machine.h"

static bool holds_floats(const Operand *value, int width) {
    return width > 0 && value->width == width && value->stride >= 4u * ROUND_UP(width, PADDING);
}

static bool holds_runs(const Operand *value, int width) {
    return width > 0 && value->width == width && width % RUN == 0 &&
           value->stride >= width / RUN * sizeof(QuantizedRun);
}

static bool is_absent_or(Constants constants, size_t count) {
    return !constants.values || constants.count == count;
}

static bool is_valid_linear(const Instruction *op) {
    const Matrix *matrix = op->matrix;
    return matrix && op->x.space != THREAD && op->out.space != THREAD &&
           (is_quantized(matrix->type) ? holds_runs : holds_floats)(&op->x, matrix->columns) &&
           holds_floats(&op->out, matrix->rows) && is_absent_or(op->bias, matrix->rows);
}

static bool is_valid_attention(const Instruction *op) {
    int heads = op->scoring.heads;
    return op->slot.kv_heads > 0 && heads > 0 && heads % op->slot.kv_heads == 0 &&
           op->x.width == (int64_t)heads * op->slot.head_size && op->scoring.window >= 0 &&
           op->x.space == WHOLE && op->out.space == WHOLE && op->kind < PAGING_COUNT &&
           !(op->kind == SOURCE_PAGES && op->flag) && is_absent_or(op->weight, heads) &&
           is_absent_or(op->bias, heads * (2 * (size_t)op->scoring.bias_radius + 1));
}

static bool is_valid(const Instruction *op, bool on_outputs) {
    const int width = op->x.width;
    const bool reads = holds_floats(&op->x, width), maps = reads && holds_floats(&op->out, width);
    const bool has_heads = op->size > 0 && width % op->size == 0;
    switch (op->opcode) {
    case LINEAR:
        return is_valid_linear(op);
    case ATTEND:
        return !on_outputs && maps && is_valid_attention(op);
    case LOOKUP:
        return !on_outputs && op->matrix && op->kind < COLUMN_COUNT &&
               holds_floats(&op->out, op->matrix->columns);
    case NORM:
        return maps && has_heads && op->weight.count == (size_t)op->size &&
               is_absent_or(op->bias, op->size);
    case ACTIVATE:
        return maps && op->kind < ACTIVATION_COUNT;
    case ADD:
    case MULTIPLY:
        return maps && holds_floats(&op->y, width);
    case AFFINE:
        return maps && op->weight.count == (size_t)width && op->bias.count == (size_t)width;
    case COPY:
        return reads && holds_floats(&op->out, op->out.width) && op->size <= width - op->from &&
               op->size <= op->out.width - op->to;
    case SELECT:
        return on_outputs && maps && op->x.space == WHOLE;
    case TURNS:
        return !on_outputs && holds_floats(&op->out, 2 * (int)op->weight.count);
    case ROTATE:
        return maps && has_heads && holds_floats(&op->y, op->y.width) && op->y.width % 2 == 0 &&
               op->y.width <= op->size;
    case QUANTIZE:
        return reads && op->matrix && is_quantized(op->matrix->type) && holds_runs(&op->out, width);
    case STORE:
        return !on_outputs && reads && holds_floats(&op->y, width) &&
               width == (int64_t)op->slot.kv_heads * op->slot.head_size &&
               (op->kind == OWN_PAGES || op->kind == PASSING_PAGES);
    case READ_OUT:
        return on_outputs && reads;
    default:
        return false;
    }
}

static void note_needs(Section *section, Stage *stage, const Instruction *op) {
    const Operand *operands[] = {&op->out, &op->x, &op->y};
    for (int i = 0; i < 3; i++) {
        size_t *bytes = &section->row_bytes[operands[i]->space];
        *bytes = MAX(*bytes, operands[i]->offset + operands[i]->stride);
    }
    size_t scratch = op->opcode == LINEAR ? PANEL_BYTES : section->row_bytes[THREAD];
    if (op->opcode == ATTEND)
        scratch = sizeof(float) *
                  (attention_scratch_floats(&op->slot) + TILE_QUERIES * state_floats(&op->slot));
    section->scratch_bytes = MAX(section->scratch_bytes, scratch);
    if (op->opcode == ATTEND || op->opcode == STORE) {
        section->uses[op->kind] = true;
        if (op->kind == PASSING_PAGES)
            section->passing_page_bytes = MAX(section->passing_page_bytes, slot_bytes(&op->slot));
    }
    stage->stores |= op->opcode == STORE;
    if (op->opcode == LOOKUP)
        section->id_limits[op->kind] = MIN(section->id_limits[op->kind], op->matrix->rows);
    if (op->opcode == READ_OUT)
        section->result_width = MAX(section->result_width, op->x.width);
    stage->row_floats = MIN(stage->row_floats + MAX(op->x.width, op->out.width), INT_MAX / 4);
}

static bool may_share_stage(Opcode first, Opcode later) {
    return first == LINEAR ? later == LINEAR : first > ATTEND && later > ATTEND;
}

const char *section_check(Section *section) {
    if (section->block_rows < 1)
        return "A block needs at least one row.";
    for (int column = 0; column < COLUMN_COUNT; column++)
        section->id_limits[column] = INT_MAX;
    for (Stage *stage = section->stages; stage < section->stages + section->count; stage++) {
        const Instruction *ops = stage->instructions;
        if (stage->count < 1)
            return "A stage is empty.";
        if (ops[0].opcode == ATTEND && section->block_rows != INT_MAX)
            return "Attention takes all rows at once.";
        for (int i = 0; i < stage->count; i++) {
            if (!is_valid(&ops[i], section->on_outputs))
                return "An instruction's operands do not fit it.";
            if (i && !may_share_stage(ops[0].opcode, ops[i].opcode))
                return "A stage mixes kinds of instruction.";
            note_needs(section, stage, &ops[i]);
        }
    }
    return NULL;
}

void section_free(Section *section) {
    for (int s = 0; s < section->count; s++) {
        Stage *stage = &section->stages[s];
        for (int i = 0; i < stage->count; i++) {
            free(stage->instructions[i].weight.values);
            free(stage->instructions[i].bias.values);
        }
        free(stage->instructions);
    }
    free(section->stages);
}
