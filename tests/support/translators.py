"""Tiny random encoder-decoders that transformers makes: the BART family and T5Gemma."""

from support import references
from support.tiny_models import BOS, BYTE_VOCABULARY_SIZE, EOS, PAD

TOKENS = {"pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}
BART = TOKENS | {
    "vocab_size": BYTE_VOCABULARY_SIZE,
    "d_model": 48,
    "encoder_layers": 2,
    "decoder_layers": 3,
    "encoder_attention_heads": 3,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 40,
    "decoder_ffn_dim": 56,
    "max_position_embeddings": 100,
    "decoder_start_token_id": EOS,
}
STACK = references.BERT_GEOMETRY | TOKENS | {"num_key_value_heads": 1, "head_dim": 16}
STACK |= {"sliding_window": 9, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 20}
FAMILIES = {
    "BartForConditionalGeneration": BART,
    "MBartForConditionalGeneration": BART | {"scale_embedding": True},
    "MarianMTModel": BART | {"scale_embedding": True, "activation_function": "swish"},
    # transformers counts these positions from the padding token's id, which is 1 in every release.
    "M2M100ForConditionalGeneration": BART | {"pad_token_id": 1},
    "T5GemmaForConditionalGeneration": {
        "vocab_size": BYTE_VOCABULARY_SIZE,
        "encoder": STACK | {"hidden_size": 36, "num_hidden_layers": 3},
        "decoder": STACK | {"max_position_embeddings": 60, "final_logit_softcapping": 3.0},
    },
}


def saved(name, folder, **changes):
    """Return the model as it is read back, which makes its fixed positions anew."""
    import torch

    model = references.random_model(name, folder, **FAMILIES[name] | changes)
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias.normal_(generator=torch.Generator().manual_seed(0))
        model.save_pretrained(folder)
    model = references.pretrained(name, folder)
    model.set_attn_implementation("eager")  # the other leaves out Gemma's cap
    return model


def generated(reference, ids, **options):
    import torch

    done = reference.generate(
        torch.tensor([ids]), return_dict_in_generate=True, output_scores=True, **options
    )
    score = done.sequences_scores[0].item() if "sequences_scores" in done else None
    return done.sequences[0].tolist(), score
