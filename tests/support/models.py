"""A tiny DINOv2 with random weights, for tests of everything but quality."""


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
