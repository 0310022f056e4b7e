"""Builds the benchmark models as `torch.onnx.export` writes them, and makes inputs for them."""

import argparse
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent / "built"

Recipe = Callable[[], tuple[Any, dict[str, Any]]]


def _image(size: int, batch: int) -> dict[str, Any]:
    import torch

    return {"input": torch.randn(batch, 3, size, size)}


def _timm(name: str) -> Recipe:
    def build() -> tuple[Any, dict[str, Any]]:
        import timm

        return timm.create_model(name, pretrained=True), _image(224, 1)

    return build


def _with_statistics(net: Any, size: int) -> Any:
    """Untrained statistics and zeroed heads let the signal vanish, which would hide errors."""
    import torch

    for layer in net.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = None
        elif isinstance(layer, torch.nn.Linear) and not layer.weight.any():
            layer.reset_parameters()
    with torch.no_grad():
        net.train()(_image(size, 8)["input"])
    return net


def torchvision_recipe(name: str, size: int = 224, batch: int = 1) -> Recipe:
    def build() -> tuple[Any, dict[str, Any]]:
        import torchvision

        return _with_statistics(torchvision.models.get_model(name), size), _image(size, batch)

    return build


def _untrained_timm(name: str, size: int, batch: int) -> Recipe:
    def build() -> tuple[Any, dict[str, Any]]:
        import timm

        options = {"img_size": size} if name.startswith(("vit", "deit", "mixer", "resmlp")) else {}
        return _with_statistics(timm.create_model(name, **options), size), _image(size, batch)

    return build


def encoder_recipe(name: str | dict[str, int], tokens: int, batch: int = 1) -> Recipe:
    """Of a trained model's name, or of the sizes of an untrained BERT."""

    def build() -> tuple[Any, dict[str, Any]]:
        import torch
        import transformers

        class Encoder(torch.nn.Module):
            def __init__(self) -> None:
                super().__init__()
                if isinstance(name, str):
                    self.net = transformers.AutoModel.from_pretrained(name)
                else:
                    self.net = transformers.BertModel(transformers.BertConfig(**name))

            def forward(self, input_ids: Any, attention_mask: Any) -> Any:
                return self.net(input_ids=input_ids, attention_mask=attention_mask)[0]

        ids = torch.randint(0, 1000, (batch, tokens))
        return Encoder(), {"input_ids": ids, "attention_mask": torch.ones_like(ids)}

    return build


HEADLINE: dict[str, Recipe] = {
    "resnet18": _timm("resnet18.a1_in1k"),
    "resnet50": _timm("resnet50.a1_in1k"),
    "mobilenet_v2": torchvision_recipe("mobilenet_v2"),
    "efficientnet_b0": torchvision_recipe("efficientnet_b0"),
    "bert_base": encoder_recipe("google-bert/bert-base-uncased", 128),
    "minilm": encoder_recipe("sentence-transformers/all-MiniLM-L6-v2", 32),
}

MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
# The same networks with random weights, which need no download.
UNTRAINED: dict[str, Recipe] = {
    **{name: torchvision_recipe(name) for name in list(HEADLINE)[:4]},
    "bert_base": encoder_recipe({}, 128),
    "minilm": encoder_recipe(MINILM, 32),
}

# Other families: how to build each, and its members.
FAMILIES: list[tuple[Callable[[str, int, int], Recipe], str]] = [
    (torchvision_recipe, "resnext50_32x4d"),
    (torchvision_recipe, "regnet_x_400mf regnet_x_800mf regnet_y_400mf regnet_y_800mf"),
    (torchvision_recipe, "mobilenet_v3_small mobilenet_v3_large"),
    (torchvision_recipe, "mnasnet0_75 mnasnet1_0 mnasnet1_3"),
    (torchvision_recipe, "shufflenet_v2_x1_0 shufflenet_v2_x1_5 shufflenet_v2_x2_0"),
    (torchvision_recipe, "squeezenet1_0 squeezenet1_1"),
    (torchvision_recipe, "densenet121 densenet169"),
    (torchvision_recipe, "convnext_tiny convnext_small"),
    (torchvision_recipe, "vgg11_bn vgg13_bn alexnet"),
    (torchvision_recipe, "googlenet"),
    (torchvision_recipe, "swin_t swin_v2_t"),
    (_untrained_timm, "vit_tiny_patch16_224 vit_small_patch32_224 deit_small_patch16_224"),
    (_untrained_timm, "mixer_s32_224 mixer_s16_224 resmlp_12_224"),
    (_untrained_timm, "ghostnet_100 ghostnet_130 lcnet_100 mobilenetv4_conv_small"),
    (_untrained_timm, "dla34 hrnet_w18_small cspdarknet53 res2net50_26w_4s"),
    (_untrained_timm, "legacy_xception xception41 rexnet_100 mixnet_s"),
    (encoder_recipe, "distilbert/distilbert-base-uncased FacebookAI/roberta-base"),
    (encoder_recipe, "intfloat/e5-small-v2 sentence-transformers/all-mpnet-base-v2"),
]


def draw(seed: int) -> dict[str, Recipe]:
    """One member of each family at an odd size. Half run at batch 1, and half at batch 8."""
    rng, drawn = random.Random(seed), {}
    batches = rng.sample([1, 8] * len(FAMILIES[::2]), len(FAMILIES))
    for (recipe, members), batch in zip(FAMILIES, batches, strict=True):
        name = rng.choice(members.split())
        low, high = (17, 200) if recipe is encoder_recipe else (97, 260)
        size = rng.randrange(low, high if batch == 1 else (low + high) // 2, 2)
        drawn[f"{name.rpartition('/')[2]}_b{batch}_{size}"] = recipe(name, size, batch)
    return drawn


def export(recipe: Recipe, path: Path) -> tuple[Any, dict[str, Any]]:
    import torch

    torch.manual_seed(0)
    net, inputs = recipe()
    path.parent.mkdir(parents=True, exist_ok=True)
    arguments = tuple(inputs.values())
    torch.onnx.export(net.eval(), arguments, path, input_names=list(inputs), verbose=False)
    return net, inputs


def model_path(name: str, recipes: dict[str, Recipe] = HEADLINE) -> Path:
    """The ONNX file of a named model, which is exported on first use."""
    path = FOLDER / f"{name}.onnx"
    if not path.exists():
        export(recipes[name], path)
    return path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(HEADLINE))
    for model in parser.parse_args().names:
        print(model_path(model))
