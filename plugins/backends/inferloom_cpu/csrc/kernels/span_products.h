/* The two products of a span, queries by keys and weights by values, for each type of cache. */
#pragma once

typedef struct {
    float *out;
    const float *x;
    const Slot *slot;
    const SpanHead *head;
    Range range;
} SpanProduct;

INLINE void multiply_span_as(CacheType type, bool is_key, int queries, SpanProduct p) {
    if (is_integer(type) && is_key)
        score_integers(type, queries, p.out, p.x, p.slot, p.head, p.range);
    else if (is_integer(type))
        weigh_integers(type, queries, p.out, p.x, p.slot, p.head, p.range);
    else if (is_key)
        score_keys(float_type(type), queries, p.out, p.x, p.slot, p.head, p.range);
    else
        weigh_values(float_type(type), queries, p.out, p.x, p.slot, p.head, p.range);
}

#define MULTIPLY_SPAN(n) multiply_span_as(type, is_key, n, *product)
INLINE void multiply_span(CacheType type, bool is_key, int queries, const SpanProduct *product) {
    WITH_CONSTANT(queries, FLOAT_TOKENS, MULTIPLY_SPAN);
}

#define DEFINE_SPAN_PRODUCTS(type)                                                                 \
    static void score_##type(int queries, const SpanProduct *product) {                            \
        multiply_span(type, true, queries, product);                                               \
    }                                                                                              \
    static void weigh_##type(int queries, const SpanProduct *product) {                            \
        multiply_span(type, false, queries, product);                                              \
    }
EACH_CACHE_TYPE(DEFINE_SPAN_PRODUCTS)

typedef struct {
    void (*score)(int, const SpanProduct *), (*weigh)(int, const SpanProduct *);
} SpanProducts;

#define NAME_SPAN_PRODUCTS(type) [type] = {score_##type, weigh_##type},
static const SpanProducts SPAN_PRODUCTS[] = {EACH_CACHE_TYPE(NAME_SPAN_PRODUCTS)};
