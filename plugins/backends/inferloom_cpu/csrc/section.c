/* Checks instructions once, so that running them needs no bounds checks. */
#include <limits.h>
#include <stdlib.h>

#include "machine.h"

static bool fits_floats(const Operand *value, int width) {
    return width > 0 && value->width == width && value->stride >= 4u * ROUND_UP(width, PADDING);
}

static bool fits_runs(const Operand *value, int width) {
    return width > 0 && value->width == width && width % RUN == 0 &&
           value->stride >= width / RUN * sizeof(QuantizedRun);
}

static bool has_all_rows(const Operand *value, int heads, int head_size) {
    return value->space == BATCH && value->width == (int64_t)heads * head_size &&
           fits_floats(value, value->width);
}

static bool is_absent_or(Constants constants, size_t count) {
    return !constants.values || constants.count == count;
}

static bool is_valid_linear(const Instruction *op) {
    const Matrix *matrix = op->linear.matrix;
    return op->x.space != THREAD && op->out.space != THREAD &&
           (is_quantized(matrix->type) ? fits_runs : fits_floats)(&op->x, matrix->columns) &&
           fits_floats(&op->out, matrix->rows) && is_absent_or(op->linear.bias, matrix->rows);
}

static bool is_valid_experts(const Instruction *op) {
    const Experts *experts = &op->experts;
    const Matrix *stack = experts->stack;
    const int64_t used = op->y.width;
    return op->x.space != THREAD && op->y.space != THREAD && op->out.space != THREAD &&
           stack->rows == (int64_t)experts->count * ROUND_UP(experts->rows, PADDING) &&
           (op->x.width == stack->columns || op->x.width == used * stack->columns) &&
           (is_quantized(stack->type) ? fits_runs : fits_floats)(&op->x, op->x.width) &&
           fits_floats(&op->y, op->y.width) && op->out.width == used * experts->rows &&
           fits_floats(&op->out, op->out.width) && is_absent_or(experts->scale, experts->count) &&
           is_absent_or(experts->bias, (size_t)experts->count * experts->rows);
}

static bool is_valid_route(const Route *route, int experts) {
    return route->used <= experts && experts % route->groups == 0 &&
           route->groups_used <= route->groups && route->group_top <= experts / route->groups &&
           is_absent_or(route->bias, experts);
}

static bool is_valid_attention(const Instruction *op) {
    const KvLocation *kv = &op->attend.kv;
    const Scoring *scoring = &op->attend.scoring;
    return scoring->heads % kv->slot.kv_heads == 0 &&
           has_all_rows(&op->x, scoring->heads, kv->slot.head_size) &&
           has_all_rows(&op->out, scoring->heads, kv->slot.value_size) &&
           !(kv->slot.is_latent && kv->slot.value_size > kv->slot.head_size) &&
           !(kv->paging == SOURCE_PAGES && scoring->is_causal);
}

static bool is_valid_store(const Instruction *op) {
    const Slot *slot = &op->store.kv.slot;
    return fits_floats(&op->x, slot->kv_heads * slot->head_size) &&
           (slot->is_latent || fits_floats(&op->y, slot->kv_heads * slot->value_size)) &&
           op->store.kv.paging != SOURCE_PAGES;
}

static bool fits_state(const StateLocation *state, size_t floats) {
    return state->paging == SCRATCH_PAGES || state->floats == floats;
}

static bool is_valid_convolution(const Convolution *convolution, size_t width) {
    return convolution->weight.count == convolution->taps * width &&
           is_absent_or(convolution->bias, width) &&
           fits_state(&convolution->state, (convolution->taps - 1) * width);
}

static bool is_valid_scan(const Instruction *op) {
    const Scan *scan = &op->scan;
    return scan->heads % scan->key_heads == 0 &&
           has_all_rows(&op->x, scan->key_heads, scan->key_size) &&
           has_all_rows(&op->y, scan->key_heads, scan->key_size) &&
           has_all_rows(&scan->values, scan->heads, scan->value_size) &&
           has_all_rows(&scan->log_decays, scan->heads, 1) &&
           has_all_rows(&scan->rates, scan->heads, 1) &&
           has_all_rows(&op->out, scan->heads, scan->value_size) &&
           fits_state(&scan->state, (size_t)op->out.width * scan->key_size);
}

static bool is_valid(const Instruction *op, bool on_outputs) {
    const int width = op->x.width;
    const bool reads_floats = fits_floats(&op->x, width);
    const bool keeps_width = reads_floats && fits_floats(&op->out, width);
    switch (op->opcode) {
    case LINEAR:
        return is_valid_linear(op);
    case ROUTE:
        return reads_floats && is_valid_route(&op->route, width) && op->out.space == THREAD &&
               fits_floats(&op->out, op->out.width) &&
               op->out.width == route_floats(op->route.used, width);
    case EXPERTS:
        return is_valid_experts(op);
    case MIX:
        return reads_floats && fits_floats(&op->y, op->y.width) &&
               fits_floats(&op->out, op->out.width) &&
               width == (int64_t)op->y.width * op->out.width;
    case REPEAT:
        return reads_floats && fits_floats(&op->out, op->out.width) && op->out.width % width == 0;
    case ATTEND:
        return !on_outputs && is_valid_attention(op);
    case CONVOLVE:
        return !on_outputs && keeps_width && op->x.space == BATCH &&
               is_valid_convolution(&op->convolve, width);
    case SCAN:
        return !on_outputs && is_valid_scan(op);
    case LOOKUP:
        return !on_outputs && fits_floats(&op->out, op->lookup.table->columns);
    case NORM:
        return keeps_width && op->norm.weight.count && width % op->norm.weight.count == 0 &&
               is_absent_or(op->norm.bias, op->norm.weight.count);
    case ACTIVATE:
    case CLAMP:
        return keeps_width;
    case ADD:
    case MULTIPLY:
        return keeps_width && fits_floats(&op->y, width);
    case AFFINE:
        return keeps_width && op->affine.scale.count == (size_t)width &&
               op->affine.shift.count == (size_t)width;
    case COPY:
        return reads_floats && fits_floats(&op->out, op->out.width) &&
               op->copy.count <= width - op->copy.x_column &&
               op->copy.count <= op->out.width - op->copy.out_column;
    case SELECT:
        return on_outputs && keeps_width && op->x.space == BATCH;
    case COS_SIN:
        return !on_outputs && fits_floats(&op->out, 2 * (int)op->cos_sin.frequencies.count);
    case ROTATE:
        return keeps_width && width % op->rotate.head_size == 0 &&
               fits_floats(&op->y, op->y.width) && op->y.width % 2 == 0 &&
               op->y.width <= op->rotate.head_size;
    case QUANTIZE:
        return reads_floats && is_quantized(op->quantize.weight_type) && fits_runs(&op->out, width);
    case STORE:
        return !on_outputs && is_valid_store(op);
    case READ_OUT:
        return on_outputs && reads_floats;
    default:
        return false;
    }
}

static void note_pages(Section *section, const KvLocation *kv) {
    section->uses[kv->paging] = true;
    if (kv->paging == SCRATCH_PAGES)
        section->scratch_page_bytes = MAX(section->scratch_page_bytes, slot_bytes(&kv->slot));
}

static void note_operands(Section *section, const Operand *a, const Operand *b, const Operand *c) {
    const Operand *operands[] = {a, b, c};
    for (int i = 0; i < 3; i++) {
        size_t *bytes = &section->row_bytes[operands[i]->space];
        *bytes = MAX(*bytes, operands[i]->offset + operands[i]->stride);
    }
}

static void note_needs(Section *section, Phase *phase, const Instruction *op) {
    note_operands(section, &op->out, &op->x, &op->y);
    size_t scratch = op->opcode == LINEAR ? PANEL_BYTES : section->row_bytes[THREAD];
    if (op->opcode == EXPERTS)
        scratch = experts_scratch_bytes(op);
    if (op->opcode == ATTEND) {
        const Slot *slot = &op->attend.kv.slot;
        scratch =
            sizeof(float) * (attention_scratch_floats(slot) + TILE_QUERIES * state_floats(slot));
        note_pages(section, &op->attend.kv);
    }
    if (op->opcode == SCAN) {
        scratch = sizeof(float) * STRIP * op->scan.key_size;
        note_operands(section, &op->scan.values, &op->scan.log_decays, &op->scan.rates);
        section->uses[op->scan.state.paging] = true;
    }
    section->scratch_bytes = MAX(section->scratch_bytes, scratch);
    if (op->opcode == CONVOLVE) {
        phase->stores_convolutions |= op->convolve.state.paging == STATE_PAGES;
        section->uses[op->convolve.state.paging] = true;
    }
    if (op->opcode == STORE) {
        phase->stores_kv = true;
        note_pages(section, &op->store.kv);
    }
    if (op->opcode == LOOKUP) {
        int *limit = &section->id_limits[op->lookup.ids];
        *limit = MIN(*limit, op->lookup.table->rows);
    }
    if (op->opcode == READ_OUT)
        section->result_width = MAX(section->result_width, op->x.width);
    phase->row_floats = MIN(phase->row_floats + MAX(op->x.width, op->out.width), INT_MAX / 4);
}

static bool takes_all_rows(Opcode opcode) {
    return opcode == ATTEND || opcode == SCAN;
}

static bool is_row_op(Opcode opcode) {
    return opcode != LINEAR && opcode != EXPERTS && !takes_all_rows(opcode);
}

static bool is_elementwise(Opcode opcode) {
    return opcode == ACTIVATE || opcode == ADD || opcode == MULTIPLY || opcode == AFFINE ||
           opcode == CLAMP || opcode == QUANTIZE;
}

static bool is_same(const Operand *a, const Operand *b) {
    return a->space == b->space && a->offset == b->offset && a->width == b->width;
}

/* The experts of a phase are sorted and their input is gathered once for all its instructions. */
static bool share_input(const Instruction *first, const Instruction *later) {
    const Experts *a = &first->experts, *b = &later->experts;
    return is_same(&first->x, &later->x) && is_same(&first->y, &later->y) && a->count == b->count &&
           a->stack->type == b->stack->type && a->stack->columns == b->stack->columns;
}

static bool may_share_phase(const Instruction *first, const Instruction *later) {
    if (first->opcode == LINEAR)
        return later->opcode == LINEAR;
    if (first->opcode == EXPERTS)
        return later->opcode == EXPERTS && share_input(first, later);
    return is_row_op(first->opcode) && is_row_op(later->opcode);
}

const char *section_check(Section *section) {
    if (section->block_rows < 1)
        return "A block needs at least one row.";
    for (int column = 0; column < ID_COLUMN_COUNT; column++)
        section->id_limits[column] = INT_MAX;
    for (Phase *phase = section->phases; phase < section->phases + section->count; phase++) {
        const Instruction *ops = phase->instructions;
        if (phase->count < 1)
            return "A phase is empty.";
        if (takes_all_rows(ops[0].opcode) && section->block_rows != INT_MAX)
            return "Attention and scans take all rows at once.";
        phase->is_elementwise = true;
        for (int i = 0; i < phase->count; i++) {
            phase->is_elementwise &=
                is_elementwise(ops[i].opcode) && ops[i].x.width == ops[0].x.width;
            if (!is_valid(&ops[i], section->on_outputs))
                return "An instruction's operands do not fit it.";
            if (i && !may_share_phase(&ops[0], &ops[i]))
                return "A phase mixes kinds of instruction.";
            note_needs(section, phase, &ops[i]);
        }
    }
    return NULL;
}

float *section_allocate(Section *section, size_t count) {
    float **grown = realloc(section->constants, (section->constant_count + 1u) * sizeof(float *));
    if (!grown)
        return NULL;
    section->constants = grown;
    return grown[section->constant_count++] = calloc(count, sizeof(float));
}

void section_free(Section *section) {
    for (int i = 0; i < section->constant_count; i++)
        free(section->constants[i]);
    for (int i = 0; i < section->count; i++)
        free(section->phases[i].instructions);
    free(section->constants);
    free(section->phases);
}
