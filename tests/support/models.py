"""Tiny models with random weights, for tests of everything but quality."""


def tiny_model(folder, seed=0, registers=0, **options):
    import torch
    import transformers

    shape = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3, "image_size": 70, "patch_size": 14}
    torch.manual_seed(seed)
    if registers:
        config = transformers.Dinov2WithRegistersConfig(**shape, **options, num_register_tokens=registers)
    else:
        config = transformers.Dinov2Config(**shape, **options)
    model = transformers.AutoModel.from_config(config).eval()
    for parameter in model.parameters():  # gains of 1 and biases of 0 would hide mistakes
        parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model


def tiny_siglip(folder, seed=0):
    """Its tokens are letters."""
    import json
    import string

    import tokenizers
    import torch
    import transformers

    letters = ["<unk>", "</s>", *string.ascii_lowercase, *string.digits, *" -"]
    shape = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 3}
    text = shape | {"vocab_size": len(letters), "bos_token_id": None, "eos_token_id": 1}
    torch.manual_seed(seed)
    config = transformers.SiglipConfig(text_config=text, vision_config=shape | {"image_size": 64, "patch_size": 16})
    model = transformers.SiglipModel(config).eval()
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({k: n for n, k in enumerate(letters)}, [], unk_token="<unk>")
    )
    tokenizer.add_special_tokens(letters[:2])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"pad_token": "</s>", "unk_token": "<unk>"}))
    return model
