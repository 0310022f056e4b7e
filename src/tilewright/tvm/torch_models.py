"""The models of `meta_schedule.testing`, from torchvision and transformers, with random weights."""

from collections.abc import Sequence
from enum import Enum

from tilewright.bench.peers import import_optional
from tilewright.errors import Error
from tilewright.graph.module import IRModule
from tilewright.runtime.ndarray import NDArray
from tilewright.tvm import front


class MODEL_TYPE(Enum):
    IMAGE_CLASSIFICATION = 1
    VIDEO_CLASSIFICATION = 2
    SEGMENTATION = 3
    OBJECT_DETECTION = 4
    TEXT_CLASSIFICATION = 5


_IMAGE_MODELS = "resnet18 resnet50 wide_resnet50_2 resnext50_32x4d mobilenet_v2 mobilenet_v3_large"
_IMAGE_MODELS += " densenet121 vgg16"
# Layers, hidden size and heads.
_BERTS = {"bert_tiny": (2, 128, 2), "bert_base": (12, 768, 12), "bert_large": (24, 1024, 16)}

MODEL_TYPES = dict.fromkeys(_IMAGE_MODELS.split(), MODEL_TYPE.IMAGE_CLASSIFICATION)
MODEL_TYPES |= dict.fromkeys(_BERTS, MODEL_TYPE.TEXT_CLASSIFICATION)


def get_torch_model(
    model_name: str, input_shape: Sequence[int], output_shape: object = None, dtype: str = "float32"
) -> tuple[IRModule, dict[str, NDArray]]:
    if model_name not in MODEL_TYPES or dtype != "float32":
        raise Error(f"the models are {', '.join(MODEL_TYPES)}, in float32")
    if model_name not in _BERTS:
        net = import_optional("torchvision").models.get_model(model_name)
        return front.from_pytorch(net.eval(), [("input0", tuple(input_shape))])
    transformers, (layers, hidden, heads) = import_optional("transformers"), _BERTS[model_name]
    config = transformers.BertConfig(
        num_hidden_layers=layers,
        hidden_size=hidden,
        num_attention_heads=heads,
        intermediate_size=4 * hidden,
        return_dict=False,
    )
    inputs = [("input_ids", (tuple(input_shape), "int64"))]
    return front.from_pytorch(transformers.BertModel(config).eval(), inputs)
