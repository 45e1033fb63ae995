"""Exports the models that benchmarks and examples use, with torch's default ONNX exporter.

    pip install torch transformers onnxscript
    python tools/export_models.py FOLDER [NAME ...]

It needs the Hugging Face hub for all but mobilenetv2. refrt itself needs none of these packages.
"""

import argparse
from pathlib import Path

import torch
import transformers
from torch.export import Dim


class Select(torch.nn.Module):
    """One field of a transformers model's result."""

    def __init__(self, model, field):
        super().__init__()
        self.model, self.field = model, field

    def forward(self, x, attention_mask=None):
        result = self.model(x) if attention_mask is None else self.model(x, attention_mask)
        return getattr(result, self.field)


class CachedDecoder(torch.nn.Module):
    """A causal language model whose key-value cache goes in and comes out as plain tensors."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, position_ids, past):
        cache = transformers.DynamicCache(config=self.model.config)
        for layer, keys, values in zip(cache.layers, past[::2], past[1::2], strict=True):
            layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values
        result = self.model(input_ids, attention_mask=attention_mask, position_ids=position_ids, past_key_values=cache)
        return result.logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


def export(module, arguments, path, inputs, outputs, dynamic_shapes):
    torch.onnx.export(
        module.eval(),
        arguments,
        path,
        input_names=inputs,
        output_names=outputs,
        dynamic_shapes=dynamic_shapes,
        external_data=False,
        verbose=False,
    )


def export_classifier(model, path):
    images = torch.randn(2, 3, 224, 224)
    export(Select(model, "logits"), (images,), path, ["pixel_values"], ["logits"], [{0: Dim("batch")}])


def resnet50(path):
    export_classifier(transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50"), path)


def mobilenetv2(path):
    """Seeded weights. Batch normalization takes its statistics from data, so no layer's activations fade away."""
    config = transformers.MobileNetV2Config(num_labels=1000, tf_padding=False)
    model = transformers.MobileNetV2ForImageClassification(config)
    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(module.weight)
        elif isinstance(module, torch.nn.BatchNorm2d):
            torch.nn.init.uniform_(module.weight, 0.5, 1.5)
            torch.nn.init.normal_(module.bias, 0.5, 0.3)
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.randn(8, 3, 224, 224))
    export_classifier(model, path)


def whisper_encoder(path):
    encoder = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    features = torch.randn(2, encoder.config.num_mel_bins, 3000)
    module = Select(encoder, "last_hidden_state")
    export(module, (features,), path, ["input_features"], ["last_hidden_state"], [{0: Dim("batch")}])


def t5_encoder(path):
    """Attention is spelled out, since the exporter cannot decompose T5's call of the fused one."""
    encoder = transformers.T5EncoderModel.from_pretrained("google-t5/t5-small", attn_implementation="eager")
    ids, mask = torch.randint(encoder.config.vocab_size, (2, 8)), torch.ones(2, 8, dtype=torch.int64)
    tokens = {0: "batch", 1: "sequence"}
    module = Select(encoder, "last_hidden_state")
    export(module, (ids, mask), path, ["input_ids", "attention_mask"], ["last_hidden_state"], [tokens, tokens])


def distilgpt2(path):
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    config = model.config
    parts = [f"{layer}.{part}" for layer in range(config.n_layer) for part in ("key", "value")]
    ids, mask = torch.randint(config.vocab_size, (2, 3)), torch.ones(2, 8, dtype=torch.int64)
    positions = torch.arange(5, 8).repeat(2, 1)
    past = [torch.randn(2, config.n_head, 5, config.n_embd // config.n_head) for _ in parts]
    tokens = {0: "batch", 1: "sequence"}
    export(
        CachedDecoder(model),
        (ids, mask, positions, past),
        path,
        ["input_ids", "attention_mask", "position_ids", *(f"past_key_values.{part}" for part in parts)],
        ["logits", *(f"present.{part}" for part in parts)],
        [tokens, {0: "batch", 1: "total_sequence"}, tokens, [{0: "batch", 2: "past_sequence"} for _ in parts]],
    )


MODELS = {function.__name__: function for function in (resnet50, mobilenetv2, whisper_encoder, t5_encoder, distilgpt2)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(MODELS)}; all by default")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(MODELS):
        parser.error(f"there is no model {min(unknown)}; there are {', '.join(MODELS)}")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.names or MODELS:
        torch.manual_seed(0)
        path = arguments.folder / f"{name}.onnx"
        MODELS[name](path)
        print(path, flush=True)


if __name__ == "__main__":
    main()
