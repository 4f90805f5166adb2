"""Any setting of a `GenerationConfig` may go with a cached call, so each must be known to leave the KV alone."""

import transformers

from kvplug_transformers.call import _CONFLICTING

READ_BY_THE_ADAPTER = "use_cache num_beams num_return_sequences pad_token_id eos_token_id"
CHOOSE_TOKENS = """
    max_length max_new_tokens min_length min_new_tokens early_stopping max_time stop_strings do_sample temperature top_k
    top_p min_p top_h typical_p epsilon_cutoff eta_cutoff repetition_penalty encoder_repetition_penalty length_penalty
    no_repeat_ngram_size encoder_no_repeat_ngram_size bad_words_ids renormalize_logits forced_bos_token_id
    forced_eos_token_id remove_invalid_values exponential_decay_length_penalty suppress_tokens begin_suppress_tokens
    sequence_bias guidance_scale watermarking_config bos_token_id decoder_start_token_id
"""
NEED_AN_UNCACHED_ARGUMENT = """
    cache_config max_cache_len compile_config disable_compile continuous_batching_config is_assistant
    num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold max_matching_ngram_size
    assistant_lookbehind target_lookbehind assistant_ensemble_weight speculation_type
    low_memory penalty_alpha dola_layers diversity_penalty num_beam_groups constraints force_words_ids
"""
"""They have an effect only beside an assistant, a `cache_implementation` or `trust_remote_code`."""
CHANGE_NO_KV = """
    output_scores output_logits return_dict_in_generate prefill_chunk_size transformers_version _from_model_config
"""


def test_every_setting_of_generate_is_classified():
    groups = READ_BY_THE_ADAPTER, CHOOSE_TOKENS, NEED_AN_UNCACHED_ARGUMENT, CHANGE_NO_KV
    unknown = set(vars(transformers.GenerationConfig())) - {*_CONFLICTING, *" ".join(groups).split()}
    assert not unknown, "if one of these changes a prompt's KV, add it to call._CONFLICTING, and otherwise here"
