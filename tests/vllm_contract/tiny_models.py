"""A tiny Qwen3 and a tiny Qwen3-VL with random weights, saved as a hub model would be."""

import torch
import transformers

TOKENIZER = {
    "pretrained_model_name_or_path": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "revision": "12fd25f77366fa6b3b4b768ec3050bf629380bac",
}
WIDTH, LAYERS, CONTEXT = 64, 3, 512
VISION_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
VISION_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n"
    "{% if message['content'] is string %}{{ message['content'] }}{% else %}"
    "{% for part in message['content'] %}"
    "{% if part['type'] == 'text' %}{{ part['text'] }}{% else %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def _decoder(tokenizer):
    return {
        "vocab_size": len(tokenizer),
        "hidden_size": WIDTH,
        "intermediate_size": 128,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": CONTEXT,
        "initializer_range": 0.1,  # large enough that a state depends on its context
    }


def build_text_model(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(**TOKENIZER)
    config = transformers.Qwen3Config(**_decoder(tokenizer), tie_word_embeddings=True)
    _save(transformers.Qwen3ForCausalLM, config, tokenizer, folder)
    tokenizer.save_pretrained(folder)


def build_vision_model(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(**TOKENIZER)
    tokenizer.add_tokens(VISION_TOKENS, special_tokens=True)
    tokenizer.chat_template = VISION_TEMPLATE
    start, end, image, video = tokenizer.convert_tokens_to_ids(VISION_TOKENS)
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [6, 5, 5], "mrope_interleaved": True}
    config = transformers.Qwen3VLConfig(
        text_config={**_decoder(tokenizer), "rope_parameters": rope},
        vision_config={
            "depth": 3,
            "hidden_size": 64,
            "intermediate_size": 128,
            "num_heads": 2,
            "out_hidden_size": WIDTH,
            "num_position_embeddings": 64,
            "deepstack_visual_indexes": [0, 1],
            "initializer_range": 0.1,
        },
        image_token_id=image,
        video_token_id=video,
        vision_start_token_id=start,
        vision_end_token_id=end,
        tie_word_embeddings=True,
    )
    _save(transformers.Qwen3VLForConditionalGeneration, config, tokenizer, folder)
    pixels = {"patch_size": 16, "size": {"shortest_edge": 64 * 64, "longest_edge": 160 * 160}}
    transformers.Qwen3VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(**pixels),
        video_processor=transformers.Qwen3VLVideoProcessor(**pixels),
        tokenizer=tokenizer,
        chat_template=VISION_TEMPLATE,
    ).save_pretrained(folder)


def _save(model_class, config, tokenizer, folder):
    torch.manual_seed(0)
    model = model_class(config)
    for name, weight in model.named_parameters():
        if name.endswith("norm.weight"):  # with all ones, the final norm would not change a state's direction
            torch.nn.init.uniform_(weight, 0.5, 1.5)
    # A back end that obeyed these would write other greedy tokens, and the same tokens for every seed.
    model.generation_config = transformers.GenerationConfig(
        do_sample=True, top_k=1, top_p=1e-6, repetition_penalty=0.1, eos_token_id=tokenizer.eos_token_id
    )
    model.save_pretrained(folder)
