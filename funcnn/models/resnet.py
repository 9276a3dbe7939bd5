"""ResNet, wide ResNet and ResNeXt, with timm's keys (which are torchvision's too).

timm's `config.json` names the network in `architecture`, and lists changes to it in `model_args`.
transformers' ResNet is the same network under other keys, which loading and saving translate.
"""

import dataclasses
import re
from typing import Any

from jax import Array
from jax.sharding import PartitionSpec

from funcnn import functional as F
from funcnn import init
from funcnn import layers as nn
from funcnn.core import Module, Param
from funcnn.models.config import Config
from funcnn.models.family import Family

# Depth: the blocks of each stage, and whether they are bottlenecks.
_DEPTHS = {
    10: ([1, 1, 1, 1], False),
    14: ([1, 1, 1, 1], True),
    18: ([2, 2, 2, 2], False),
    26: ([2, 2, 2, 2], True),
    34: ([3, 4, 6, 3], False),
    50: ([3, 4, 6, 3], True),
    101: ([3, 4, 23, 3], True),
    152: ([3, 8, 36, 3], True),
    200: ([3, 24, 36, 3], True),
}
# The letter after the depth.
_VARIANTS: dict[str, dict[str, Any]] = {
    "": {},
    "c": {"stem_type": "deep", "stem_width": 32},
    "s": {"stem_type": "deep", "stem_width": 64},
    "d": {"stem_type": "deep", "stem_width": 32, "avg_down": True},
    "t": {"stem_type": "deep_tiered", "stem_width": 32, "avg_down": True},
}
_NAME = re.compile(
    r"(?:tv_|gluon_|ssl_|swsl_|ig_)?(?P<wide>wide_)?resnex?t(?P<depth>\d+)(?P<variant>[csdt]?)"
    r"(?:_2|_(?P<groups>\d+)x(?P<width>\d+)d)?(?:\..*)?"
)


@dataclasses.dataclass(frozen=True)
class Options:
    layers: list
    bottleneck: bool
    num_classes: int = dataclasses.field(default=1000, metadata={"least": 0})
    in_chans: int = 3
    cardinality: int = 1
    base_width: int = 64
    stem_type: str = ""
    stem_width: int = 64
    avg_down: bool = False
    drop_rate: float = 0.0
    zero_init_last: bool = True


@dataclasses.dataclass(frozen=True)
class TransformersOptions:
    depths: list | None = None
    layer_type: str = "bottleneck"
    num_channels: int = 3


def _transformers_options(config: Config) -> Options:
    c = config.read(TransformersOptions)
    bottleneck = c.layer_type != "basic"
    config.require(layer_type="bottleneck" if bottleneck else "basic")
    widths = [planes * (4 if bottleneck else 1) for planes in (64, 128, 256, 512)]
    config.require(embedding_size=64, hidden_sizes=widths, hidden_act="relu")
    config.require(downsample_in_first_stage=False, downsample_in_bottleneck=False)
    return Options(
        c.depths or _DEPTHS[50][0], bottleneck, config.num_labels, c.num_channels, zero_init_last=False
    )


def timm_name(architecture: object) -> re.Match[str] | None:
    """The parts of the name of a timm architecture, if it is one of this file's."""
    name = _NAME.fullmatch(str(architecture))
    return name if name and int(name["depth"]) in _DEPTHS else None


def _timm_options(config: Config) -> Options:
    name = timm_name(config.get("architecture"))
    if name is None:
        raise ValueError(f"expected the name of a plain ResNet, got {config.get('architecture')!r}.")
    layers, bottleneck = _DEPTHS[int(name["depth"])]
    values = {"layers": layers, "bottleneck": bottleneck, **_VARIANTS[name["variant"]]}
    if name["wide"]:
        values["base_width"] = 128
    if name["groups"]:
        values |= {"cardinality": int(name["groups"]), "base_width": int(name["width"])}

    trained = config.get("pretrained_cfg") or config
    values["in_chans"] = (trained.get("input_size") or [3])[0]
    values["num_classes"] = trained.get("num_classes", 1000)
    changes = config.get("model_args") or {}
    config.require(global_pool="avg")
    others = changes.keys() - {field.name for field in dataclasses.fields(Options)}
    fixed: dict[str, Any] = {**dict.fromkeys(others), "global_pool": "avg", "output_stride": 32}
    Config(changes).require(**fixed)
    values |= changes
    values["num_classes"] = config.get("num_classes", values["num_classes"])
    return Config(values).read(Options)


def conv(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, groups=groups, bias=False)
    return layer.with_(
        weight=layer.weight.with_(init=init.kaiming_normal(mode="fan_out", nonlinearity="relu"))
    )


def last_norm(c: Options, channels: int) -> nn.BatchNorm2d:
    """The norm that ends a block. timm starts it at zero, so that a new block passes its input on."""
    layer = nn.BatchNorm2d(channels)
    return layer.with_(weight=Param((channels,), init.zeros)) if c.zero_init_last else layer


def shortcut(c: Options, inputs: int, outputs: int, stride: int) -> Module:
    if stride == 1 and inputs == outputs:
        return nn.Identity()
    if not c.avg_down:
        return nn.Sequential(conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))
    pool = nn.Identity() if stride == 1 else nn.AvgPool2d(2, stride, ceil_mode=True, count_include_pad=False)
    return nn.Sequential(pool, conv(inputs, outputs, 1), nn.BatchNorm2d(outputs))


class BasicBlock(Module):
    def __init__(self, c: Options, inputs: int, planes: int, stride: int) -> None:
        self.outputs = planes
        self.conv1 = conv(inputs, planes, 3, stride)
        self.bn1 = nn.BatchNorm2d(planes)
        self.conv2 = conv(planes, planes, 3)
        self.bn2 = last_norm(c, planes)
        self.downsample = shortcut(c, inputs, planes, stride)

    def forward(self, x: Array) -> Array:
        y = F.relu(self.bn1(self.conv1(x)))
        return F.relu(self.bn2(self.conv2(y)) + self.downsample(x))


class Bottleneck(Module):
    def __init__(self, c: Options, inputs: int, planes: int, stride: int) -> None:
        width = planes * c.base_width // 64 * c.cardinality
        self.outputs = 4 * planes
        self.conv1 = conv(inputs, width, 1)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = conv(width, width, 3, stride, c.cardinality)
        self.bn2 = nn.BatchNorm2d(width)
        self.conv3 = conv(width, self.outputs, 1)
        self.bn3 = last_norm(c, self.outputs)
        self.downsample = shortcut(c, inputs, self.outputs, stride)

    def forward(self, x: Array) -> Array:
        y = F.relu(self.bn1(self.conv1(x)))
        y = F.relu(self.bn2(self.conv2(y)))
        return F.relu(self.bn3(self.conv3(y)) + self.downsample(x))


def stem(c: Options) -> tuple[Module, int]:
    """The first convolution, or the three that stand in for it, and its channels."""
    if "deep" not in c.stem_type:
        return conv(c.in_chans, 64, 7, stride=2), 64
    first = 3 * (c.stem_width // 4) if "tiered" in c.stem_type else c.stem_width
    layers = nn.Sequential(
        conv(c.in_chans, first, 3, stride=2),
        nn.BatchNorm2d(first),
        nn.ReLU(),
        conv(first, c.stem_width, 3),
        nn.BatchNorm2d(c.stem_width),
        nn.ReLU(),
        conv(c.stem_width, 2 * c.stem_width, 3),
    )
    return layers, 2 * c.stem_width


class ResNet(Module):
    """From images of `(batch, channels, height, width)` to logits, or to pooled features with no classes."""

    block_lists = ("layer1", "layer2", "layer3", "layer4")

    def __init__(self, config: Config) -> None:
        c = _transformers_options(config) if config.get("model_type") == "resnet" else _timm_options(config)
        self.config = config
        self.conv1, channels = stem(c)
        self.bn1 = nn.BatchNorm2d(channels)
        self.maxpool = nn.MaxPool2d(3, stride=2, padding=1)
        block = Bottleneck if c.bottleneck else BasicBlock
        stages = []
        for stage, depth in enumerate(c.layers):
            blocks = []
            for index in range(depth):
                blocks.append(block(c, channels, 64 * 2**stage, stride=2 if stage and not index else 1))
                channels = blocks[-1].outputs
            stages.append(nn.Sequential(*blocks))
        self.layer1, self.layer2, self.layer3, self.layer4 = stages
        self.drop = nn.Dropout(c.drop_rate)
        self.fc = nn.Linear(channels, c.num_classes) if c.num_classes else nn.Identity()

    def forward_features(self, x: Array) -> Array:
        """The last stage's feature maps."""
        x = self.maxpool(F.relu(self.bn1(self.conv1(x))))
        return self.layer4(self.layer3(self.layer2(self.layer1(x))))

    def forward(self, x: Array) -> Array:
        return self.fc(self.drop(self.forward_features(x).mean(axis=(-2, -1))))


def _split_channels(model: Module) -> dict[str, PartitionSpec]:
    """Splits the channels between each block's last two convolutions, as a transformer's MLP is split."""
    if not isinstance(model, ResNet):
        return {}
    first, second = ("conv2", "conv3") if isinstance(model.layer1[0], Bottleneck) else ("conv1", "conv2")
    return {f"layer*.{first}": PartitionSpec("model"), f"layer*.{second}": PartitionSpec(None, "model")}


def _with_classes(config: Config, count: int) -> Config:
    if _timm_options(config).num_classes == count:
        return config
    config = config.without("label_names", "label_descriptions").with_(num_classes=count)
    if "num_classes" in (changes := config.get("model_args") or {}):
        return config.with_(model_args=changes | {"num_classes": count})
    return config


def _transformers_key(key: str) -> str:
    """transformers' name for one of the model's keys."""
    *path, leaf = key.split(".")
    if path == ["fc"]:
        return f"classifier.1.{leaf}"
    kind = "convolution" if path[-1].startswith("conv") or path[-1] == "0" else "normalization"
    if len(path) == 1:
        return f"resnet.embedder.embedder.{kind}.{leaf}"
    stage, block, part = path[:3]
    part = "shortcut" if part == "downsample" else f"layer.{int(part[-1]) - 1}"
    return f"resnet.encoder.stages.{int(stage[-1]) - 1}.layers.{block}.{part}.{kind}.{leaf}"


TIMM = Family(
    architectures={"ResNet": ResNet},
    classifier="ResNet",
    spare=("fc.*",),
    head=("fc.*",),
    parallel=_split_channels,
    relabel=_with_classes,
)
TRANSFORMERS = Family(
    architectures={"ResNetForImageClassification": ResNet},
    classifier="ResNetForImageClassification",
    head=("fc.*",),
    parallel=_split_channels,
    file_key=_transformers_key,
)
